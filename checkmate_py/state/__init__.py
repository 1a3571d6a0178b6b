"""Training state that waits on the host: the optimizer's, gradients and frozen weights.

`placement.py` chooses what waits there. The rest of the package sees only a budget for the step.

Moving state is preferred to tiles, unless `exact=False`. A frozen weight moves if it is in a member
of a `ModuleList` or a `Sequential` that holds at most a third of them, and no other module shares
it. The pool keeps what the first update pinned.
"""
