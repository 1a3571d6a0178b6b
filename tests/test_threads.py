import subprocess
import sys
from pathlib import Path

import checkmate_py

ROOT = Path(checkmate_py.__file__).parent
AMONG_GARBAGE = """
import gc, runpy, sys, threading

frames = runpy.run_path(sys.argv[1])["frames"]
for threshold in range(1, 50):
    gc.collect()
    gc.set_threshold(threshold)
    for _ in range(100):
        cycle = [threading.local()]
        cycle.append(cycle)
        del cycle
        assert list((lambda: frames())()) == [threading.get_ident()] and gc.isenabled()
"""


def test_threads_are_listed_while_a_thread_local_awaits_collection():
    subprocess.run(
        [sys.executable, "-c", AMONG_GARBAGE, ROOT / "threads.py"], check=True, timeout=60
    )


def test_no_other_module_asks_python_for_them():
    askers = [each.name for each in ROOT.rglob("*.py") if b"_current_frames" in each.read_bytes()]
    assert askers == ["threads.py"]
