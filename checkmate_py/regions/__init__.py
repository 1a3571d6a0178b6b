"""Checkpointing by hand: regions that are rerun or offloaded, under eager's own autograd."""
