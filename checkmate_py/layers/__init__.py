"""One layer of a model as a graph with no reruns, which runs inside a step that is eager's own.

It hands over one gradient for each use of an input, so that autograd adds them in eager's order.
Layers that are alike share one graph, at all lengths. `variants.py` makes its forms with tiles and
groups. Once a layer has needed tiles, or with `exact=False`, it gets them whenever it would take
half of the budget.
"""
