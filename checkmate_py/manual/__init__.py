"""Checkpointing by hand: regions, offload and sequences."""
