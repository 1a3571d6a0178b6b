"""Open the pickles of releases 7d8214f and 0734b76, which hold the planner's own objects.

Each name here is one that they look up. The objects are read as bags of attributes, and upgraded to
the fields of `pickles.py`.
"""

from types import SimpleNamespace
from typing import Any

from . import pickles, planfile

Planner = Options = StoredPlan = SimpleNamespace
Schedules = list


def wrap(module: Any, planner: SimpleNamespace) -> Any:
    return pickles.restore("planned module", _upgraded(planner), module)


def Within(planner: SimpleNamespace) -> Any:
    return pickles.restore("limit", _upgraded(planner))


def _Assignment(function: Any, owner: Any, earlier: None) -> Any:
    return pickles.restore("assigned forward", None, function, owner)


def _upgraded(planner: SimpleNamespace) -> str:
    fields = vars(planner) | vars(planner.options)
    fields["schedules"] = fields.get("in_hand", fields.get("_in_hand"))
    if (given := fields.get("_given")) is not None:
        plan = planfile.StoredPlan(**vars(given))
        document = planfile.to_document(plan) | {"version": 4 if plan.kernels else 1}
        fields["given"] = planfile.from_document(document, plan.origin)
    return pickles.dumps(fields)
