"""The mixed-integer program, and the back ends that solve or relax it.

docs/formulation.md states the program. If its costs add up to more than 2**40 times their common
divisor (2**34 for CBC), rounding may leave the best plan "feasible", with a tiny gap. Another
integer solver is only a `Backend`, like `cbc.py`.
"""
