"""One layer of a model as a graph with no reruns, which runs inside a step that is eager's own."""
