"""Show a plan: as a table by submodule, as figures, and as one page."""
