import os

import pytest

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # torch.profiler is otherwise noisy
pytest.register_assert_rewrite("tests.support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
