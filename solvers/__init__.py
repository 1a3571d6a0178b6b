"""Rematerialization solvers on plain integers. Nothing here imports torch."""

from .api import SOLVERS, solve
from .graph_files import read_graph
from .problem import HostPool, Operator, Problem, Schedule
from .result import Result
from .simulator import Simulation, simulate

__all__ = [
    "SOLVERS",
    "HostPool",
    "Operator",
    "Problem",
    "Result",
    "Schedule",
    "Simulation",
    "read_graph",
    "simulate",
    "solve",
]
