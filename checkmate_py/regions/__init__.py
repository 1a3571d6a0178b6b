"""Checkpointing by hand: regions that are rerun or offloaded, under eager's own autograd.

So the simulator does not know their peak. `mark_regions` ranks its choices roughly (`survey.py`),
and then counts the peak in a dry run (`peak.py`).
"""
