"""The `nullgpu` command: this Python, with the stub in place of the CUDA driver."""

import os
import sys

from tightfit_nullgpu._build import LIBRARY, BuildError, build

UNAVAILABLE = 69
"""The exit status where the stub cannot be built: EX_UNAVAILABLE."""
RUNNING = "NULL_GPU"
"""Set in the environment of a process that is on the null GPU."""

_USAGE = """usage: nullgpu SCRIPT [ARG ...]    or any other arguments of python, such as -m pytest

Runs Python on a stub CUDA driver. NULL_GPU_MIB, NULL_GPU_COUNT and NULL_GPU_NAME describe its
cards, and NULL_GPU_CACHE names a folder for the compilers' caches."""


def main() -> None:
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        print(_USAGE)
        return
    try:
        folder = build()
    except BuildError as error:
        print(f"There is no null GPU: {error}", file=sys.stderr)
        sys.exit(UNAVAILABLE)
    # All kernels take the same time here, so what autotuning picks must not reach a real cache.
    cache = os.environ.get("NULL_GPU_CACHE", str(folder / "cache"))
    environment = os.environ | {
        RUNNING: "1",
        "LD_PRELOAD": str(folder / LIBRARY),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TORCHINDUCTOR_CACHE_DIR": cache,
        "TRITON_CACHE_DIR": f"{cache}/triton",
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),
        "CUDA_CACHE_DISABLE": "1",
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
    }
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)
