"""Rewrites of a `Step` that run before the solver, in the order of `pipeline.PASSES`."""
