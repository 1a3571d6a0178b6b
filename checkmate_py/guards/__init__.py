"""What a capture assumed, and the checks that it still holds for a call.

They cover the inputs' and weights' shapes, strides, dtypes, devices, `requires_grad` and aliasing;
other arguments; autocast and kernel switches; hooks; every attribute that forward read, six levels
deep; and the globals and closures that the user's code, torch, torchvision, Transformers and peft
name. `audit.py` shows that this is all that the code could read, or names what it misses.
"""
