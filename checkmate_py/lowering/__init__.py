"""From a `Step` and a schedule to an FX graph, and from that to Python functions."""
