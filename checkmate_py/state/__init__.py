"""Training state that waits on the host: the optimizer's, gradients and frozen weights.

`placement.py` chooses what waits there. The rest of the package sees only a budget for the step.
"""
