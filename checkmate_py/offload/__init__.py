"""Host memory as a second pool: the memory itself, the copies, and what `offload=` asks for."""
