"""Tensors that are not made until something needs their values, and the calls behind them.

    a wide product -put off-> DeferredCalls -a small result is needed-> a sweep, in tiles

What is put off are calls of torch's functions, above autograd. `live/products.py` patches the
products, and the subclass tells `live/deferring.py` of the rest. `layers/sweeps.py` makes the
pending calls a module, which gets tiles as a layer does, so there is one set of rules. Where they
are not sure to pass the budget, or a reader has no rule, `live/forcing.py` runs them as they were
written, which gives eager's bits. The Python object then swaps its contents with the real tensor's,
so that every reference sees that.

A write in forward first copies an operand. When forward ends, a weight that a living call reads
becomes copy-on-write, so an optimizer's step copies the head's weight while the user holds such a
tensor. Its gradient must be asked for before its loss has run.
"""
