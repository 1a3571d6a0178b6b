"""The planned module: guards, the cache of plans, and the link to autograd."""
