"""Give a step's groups their Inductor kernels, and keep whatever measures as the quicker."""
