"""From a captured step and a budget to a `Solution`."""
