"""The planned module: how each call is routed, and how a graph runs under autograd.

`routing.py` says how a call runs, and `runner.py` does as it says. Backward is a chain of autograd
nodes (`chain.py`). Where the plan's backward cannot serve, `fallback.py` has `replay.py` run the
module's own forward again. That is refused with `mode="graph"`, and where the second forward could
differ: if something that it read has changed, or if it both reads and edits a large tensor.

Each forward has a `Claim` on the budget, and `pending.py` divides a size among those that await one
backward. A lone forward works none of this out.

A `forward` that is assigned to the module is routed as a module of its own (`assigned.py`). A
pickle or a second `solve` drops it, with a warning.
"""
