"""From a captured step and a budget to a `Solution`.

`plans.plan` changes none of its arguments. A frozen `Request` holds the settings, and in `known`
what earlier plans have shown. A `Planner` swaps it for the next after each plan, and gives the
warnings that the plan carries. `plan` walks `CANDIDATES`, and "auto" does so at one size after
another. If none fits, the nearest `Miss` is the answer, and only the outermost caller raises it as
a `BudgetError`. The `checkmate_py` logger names each candidate and its outcome at `DEBUG`.

A new `Candidate` needs a test of its place in `tests/planning/test_candidates.py`. For a new form
of the step, mark the `eager` step and run the passes again, as `Prepared.rewinding` does, since
tiles and groups start from that step. List it in `Job.whole_forms`, where known, given and cached
plans are looked for.
"""
