"""Run the user's own forward, and control only what autograd keeps of it."""
