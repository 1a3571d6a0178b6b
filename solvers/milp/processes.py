"""Run a solver as a child process, which the clock or Ctrl-C can stop at any moment."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ..search import Search
from .rows import SolverError

_POLL_SECONDS = 0.05


@contextmanager
def working_folder(name: str) -> Iterator[Path]:
    """A folder for the files of the solver `name`, which fails as a solver if they do not fit."""
    try:
        with TemporaryDirectory(prefix="checkmate-") as folder:
            yield Path(folder)
    except OSError as error:
        raise SolverError(
            f"{name} cannot use the temporary folder ({error}): make room there, or set TMPDIR"
        ) from error


def run_process(name: str, command: Sequence[str], folder: Path, search: Search) -> str | None:
    """Run `command` in `folder`. Returns what it printed, or None if the time ran out."""
    log = folder / "output.log"
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        except OSError as error:
            raise SolverError(f"{name} cannot be started ({error})") from error
        try:
            while search.seconds_left and process.returncode is None:
                search.report(name)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(min(_POLL_SECONDS, search.seconds_left))
            status = process.poll()
        finally:
            process.kill()
            process.wait()
    if status is None:
        return None
    text = log.read_text(errors="replace")
    if status:
        last_line = text.strip().rpartition("\n")[2]
        raise SolverError(f"{name} failed with exit status {status} ({last_line or 'no output'})")
    return text
