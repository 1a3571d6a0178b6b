"""From a module and a call to a `Step`, on fake tensors.

Forward and backward run below autograd and autocast, so the step has exactly the operators that
eager runs. Where torch takes another formula for a traced tensor, `formulas.py` puts eager's back.

There are two tracers because they answer different questions. Capture must record a step that can
stand in for the user's code, and refuses what it cannot repeat. `tracing/dry_run.py` only watches,
so `profile` works on any module, on real copies if need be.

A size of 1 gets a capture of its own. `len(x)` and torch's RNN layers fix a dimension, and any
other free size is a `torch.SymInt` here.
"""
