"""Rewrites of a `Step` that run before the solver, in the order of `pipeline.PASSES`.

So the solver's bound and a plan's `overhead` refer to the rewritten step, while the baseline's peak
is eager's. No pass changes a bit of the results, except that where two NaNs meet, either may
survive. In the tests, `tests/ir/lint.py` checks the step after each pass and names the one at
fault.

A narrow mask for ReLU's backward is left out: the next layer needs ReLU's result anyway, so the
mask would only add to what is kept.
"""
