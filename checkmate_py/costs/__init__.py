"""From a `Step` to a `Problem`: the time, storages and workspace of each operator."""
