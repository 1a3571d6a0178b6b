"""The linear relaxation on SciPy's HiGHS.

A call into HiGHS cannot be interrupted, so this file is also the program of a child process:
`python highs.py` reads `model.npz` and writes `answer.npz`. It imports nothing from the package.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np


def solve_arrays(model: Mapping[str, Any]) -> dict[str, Any]:
    """SciPy's status and message and, at an optimum, the values and the prices of the rows."""
    from scipy.optimize import linprog
    from scipy.sparse import csr_array

    shape = len(model["limits"]), len(model["costs"])
    matrix = csr_array((model["weights"], model["columns"], model["starts"]), shape, dtype=float)
    scale = max(1, model["costs"].max()) / 1000
    options = {"time_limit": float(model["seconds"])}
    result = linprog(
        model["costs"] / scale, matrix, model["limits"], bounds=(0, 1), options=options
    )
    answer = {"status": result.status, "message": result.message}
    if result.status == 0:
        answer |= {"values": result.x, "prices": -scale * result.ineqlin.marginals}
    return answer


if __name__ == "__main__":
    np.savez("answer.npz", **solve_arrays(np.load("model.npz")))
