"""Questions that take several plans to answer: the frontier, and the largest batch."""
