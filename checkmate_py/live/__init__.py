"""Run the user's own forward, and control only what autograd keeps of it.

    forward -> Values and Operations -record-> Step -solve-> Schedule -> Guide -> the next step

**The tape.** A dispatch mode notes each call of an operator as an *operation*. A *value* is one
version of a storage, and saved-tensor hooks hand autograd a reference to it in place of the tensor.
Backward is autograd's own, and unpacking reruns what is missing. Before each call the enforcer
makes room for that kernel's measured demand. Each event extends a hash of the operators, shapes and
data flow, which says whether this is the step that a guide was made for.

Outside blocks, backward is always watched, though that costs time. One that has fitted once may not
fit again: hooks, autocast, the gradient that arrives, frozen weights and what forward kept all
change its memory, and leave its nodes the same.

A hook that forward registers holds the step open. If it runs a forward, it begins a step of its own
on the same tape. A forward in any other hook, or in a custom backward, is only counted.

A step is planned if it comes again, or if the nearest plan's advice runs out. With gradients inside
forward it also drops tensors during forward, so it can stay below its plan's peak.

**Blocks.** The first step surveys a call on the tape and measures its backward, which gives a
`Profile`. A later call with that `Signature`, at lengths that are no longer, runs off the tape and
stands on it as one operation, with a `Frame` for autograd and a `Recipe` to rerun it. It stays on
the tape under "min", after a gradient inside forward, if its sizes depend on values, and on a CPU
if it barely fits and lengths change.

- All that a block saves is one *bundle*: a value on the meta device that holds the real tensors. A
  layer's bundle can be dropped in tiers (`thinning.py`).
- Off the tape, the ledger follows the GPU's allocator. On a CPU only graphs leave the tape, and
  they report what they leave. Either way the enforcer makes room for the profile's bounds.
- A layer's graph is used only where it holds no more than eager's code, which was measured. One
  with tiles or groups is priced kernel by kernel instead (`rounding.py`).
- A layer has no exact graph if backward runs under autocast, nor on a CPU if autocast keeps casts
  of its weights or the tape's finer plan is faster.
- A rerun finds its Python state by `conditions.py`, its modules by `roll.py`, its weights by
  `reads.py`, the graphs inside it by `scripts.py`, and their random state by `dice.py`. It trusts
  that a function which drew from no other generator and wrote through no `.data` when it was
  surveyed does not begin to.
"""
