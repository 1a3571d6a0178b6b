"""Host memory as a second pool: the memory itself, the copies, and what `offload=` asks for.

Graphs, live steps and regions all use these. A tensor counts until its store has ended and from
when its fetch starts, so a plan that offloads uses most of its budget. A live step with no plan yet
hides none of its copies. One with operators on a side stream does not offload, and one with
`retain_graph=True` keeps what cannot be recomputed.
"""
