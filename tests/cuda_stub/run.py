"""Run Python on a pretend H100, on which torch's host code runs and kernels do nothing.

python -m tests.cuda_stub.run [--card 24GiB] [--devices N] script.py [ARGUMENT ...]
python -m tests.cuda_stub.run [--card 24GiB] [--devices N] -m pytest [ARGUMENT ...]

docs/contributing.md says what it shows, and what it cannot.
"""

import argparse
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from checkmate_py.budget import parse_budget

HERE = Path(__file__).resolve().parent
LIBRARY = "libcuda.so.1"  # the driver's name, because torch also opens that by name

STUBBED = re.compile(r"\b(?:__cuda|cuda|cu|cublas|cudnn)[A-Z]\w+")
# Triton's launcher calls these, beyond what torch does.
FOR_TRITON = """cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit cuDeviceGet cuDevicePrimaryCtxRetain
cuDriverGetVersion cuFuncSetAttribute cuFuncSetCacheConfig cuInit cuLaunchKernel cuLaunchKernelEx
cuModuleGetFunction cuModuleLoadData cuModuleUnload cuPointerGetAttribute"""
# The body of each function that stub.cpp does not define: the first rule that matches.
BODIES = {
    r"(cudaStream|cublas\w*|cudnn)Create|cudaGraphInstantiate"
    r"|cuModule(Load|GetFunction)": "cuda_stub_create(first)",
    r"(__cuda|cuda|cu)(Graph)?Launch|cublas([SDCZH][a-z]|Gemm|Dot|LtMatmul$)"
    r"|cudnn(?!Get|Set)\w*(Execute|Forward|Backward)": "cuda_stub_launch()",
    r"": "0",
}


def no_ops(torch: Path) -> str:
    """C source with a weak definition of each function that torch imports from those libraries."""
    command = ["nm", "--dynamic", "--undefined-only", *map(str, torch.glob("lib/*.so"))]
    lines = ["int cuda_stub_create(void*), cuda_stub_launch(void);"]
    imported = subprocess.check_output(command, text=True)
    for name in sorted(set(STUBBED.findall(imported + FOR_TRITON))):
        body = next(body for rule, body in BODIES.items() if re.match(rule, name))
        lines.append(f"__attribute__((weak)) int {name}(void* first) {{ return {body}; }}")
    return "\n".join(lines)


def _torch_and_headers() -> tuple[Path, list[Path]]:
    torch = Path(importlib.util.find_spec("torch").origin).parent
    return torch, [torch.parent / "nvidia" / wheel / "include" for wheel in ("cu13", "cudnn")]


def obstacle() -> str | None:
    """Why the stub cannot be built here, if it cannot."""
    if sys.platform != "linux" or not (shutil.which("g++") and shutil.which("nm")):
        return "the CUDA stub needs Linux, g++ and nm"
    if not all(folder.is_dir() for folder in _torch_and_headers()[1]):
        return "the CUDA stub needs a CUDA 13 build of torch, with its nvidia wheels beside it"
    return None


def build() -> Path:
    """The stub for this interpreter's torch, compiled on first use."""
    torch, headers = _torch_and_headers()
    sources = HERE / "stub.cpp", HERE / "run.py", torch / "version.py"
    key = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    library = cache / "checkmate_py" / "cuda_stub" / key / LIBRARY
    if library.exists():
        return library

    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as name:
        scratch = Path(name)
        (scratch / "crt").mkdir()
        (scratch / "crt" / "host_defines.h").touch()  # stub.cpp defines what it would hold
        (scratch / "no_ops.c").write_text(no_ops(torch))
        command = ["g++", "-O1", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}"]
        command += [f"-isystem{folder}" for folder in (scratch, *headers)]
        command += [str(HERE / "stub.cpp"), "-xc", "no_ops.c", "-ldl", "-o", LIBRARY]
        subprocess.run(command, cwd=scratch, check=True)
        (scratch / LIBRARY).replace(library)  # atomic, as several runs may start at once
    return library


def environment(card: str = "80GiB", devices: int = 1) -> dict[str, str]:
    """The variables of a process that is to run on the stub."""
    preloaded = dict.fromkeys([str(build()), *os.environ.get("LD_PRELOAD", "").split(os.pathsep)])
    return os.environ | {
        "LD_PRELOAD": os.pathsep.join(filter(None, preloaded)),
        "TRITON_LIBCUDA_PATH": str(build().parent),
        "CUDA_STUB_CARD_BYTES": str(parse_budget(card).size),
        "CUDA_STUB_DEVICES": str(devices),
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # sharing them needs NVML
    }


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--card", default="80GiB", help="each device's memory (80GiB)")
    parser.add_argument("--devices", type=int, default=1, choices=range(1, 17), metavar="N")
    arguments = sys.argv[1:]
    ours = 0  # our options come first, and all that follows them is Python's
    while ours < len(arguments) and arguments[ours].startswith(("--", "-h")):
        ours += 1 if "=" in arguments[ours] else 2
    options = parser.parse_args(arguments[:ours])
    if reason := obstacle():
        sys.exit(reason)
    command = [sys.executable, *arguments[ours:]]
    os.execve(sys.executable, command, environment(options.card, options.devices))


if __name__ == "__main__":
    main()
