"""What users keep on disk: plan files, cache folders and pickles. Only this knows old formats.

To add a field to a plan file, put it in `StoredPlan`, in `_TEXTS` or `_OPTIONAL_LISTS`, and in
`_to_body` and `_from_body`, and raise the version in `upgrades.py`. `Solution.stored` fills it, and
`planning/adopting.py` reads it.

To add a setting that is pickled, give it a default in `Request` and a row in `FIELDS` of
`pickles.py`, and raise the version there. If plans depend on it, pass it from `adopting._entry` to
`Key` in `cache.py`, and add it to `file_name`.
"""
