"""From a `Step` to a `Problem`: the time, storages and workspace of each operator.

Each distinct operator that has no hidden state runs alone, on made-up data. So the largest thing
that planning allocates is one operator's inputs and outputs, and most tensors that only tiles can
hold are never made whole. A custom operator that may not run gets twice its tensors' bytes as
workspace, which is a guess.

On a card, time is taken by CUDA events from a cold L2 cache, and workspace is read from the
allocator on the thread that will run the kernel. Each tensor counts as the largest block that the
allocator may give it under the settings that torch reports. Torch 2.11 cannot tell us of a later
change of those.
"""
