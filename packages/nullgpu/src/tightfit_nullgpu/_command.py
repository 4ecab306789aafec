"""The `nullgpu` command: this Python, with the stub in place of the CUDA driver."""

import os
import sys
from collections.abc import Sequence

from tightfit_nullgpu._build import LIBRARY, BuildError, build

UNAVAILABLE = 69
"""The exit status where the stub cannot be built: EX_UNAVAILABLE."""
RUNNING = "NULL_GPU"
"""Set in the environment of a process that is on the null GPU."""
VALUES = "NULL_GPU_VALUES"
"""The switch that gives kernels values: 1 or 0."""

_CAPABILITIES = ("75", "80", "86", "89", "90")
_USAGE = """usage: nullgpu SCRIPT [ARG ...]    or any other arguments of python, such as -m pytest

Runs Python on a stub CUDA driver. NULL_GPU_MIB, NULL_GPU_COUNT, NULL_GPU_SM and NULL_GPU_NAME
describe its cards. NULL_GPU_VALUES=1 gives its kernels values, and NULL_GPU_CACHE names a folder
for the compilers' caches."""


def has_values() -> bool:
    """True if this process runs on the null GPU, with emulated values."""
    return RUNNING in os.environ and os.environ.get(VALUES) == "1"


def after_torch_import() -> None:
    """The entry point that torch calls at the end of its import, in any process."""
    if has_values():
        from tightfit_nullgpu._values import install

        install()


def main() -> None:
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        print(_USAGE)
        return
    capability, values = _setting("NULL_GPU_SM", "90", _CAPABILITIES), _setting(VALUES, "0", "01")
    try:
        folder = build()
    except BuildError as error:
        print(f"There is no null GPU: {error}", file=sys.stderr)
        sys.exit(UNAVAILABLE)
    # All kernels take the same time here, so what autotuning picks must not reach a real cache.
    caches = os.environ.get("NULL_GPU_CACHE", folder / "cache")
    cache = f"{caches}/sm{capability}-values{values}"
    environment = os.environ | {
        RUNNING: "1",
        "LD_PRELOAD": str(folder / LIBRARY),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TORCHINDUCTOR_CACHE_DIR": cache,
        "TRITON_CACHE_DIR": f"{cache}/triton",
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),
        "CUDA_CACHE_DISABLE": "1",
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
        # torch's own Python kernels would lie on top of the emulating ones, and under a suspended
        # dispatch mode call themselves for ever.
        "TORCH_DISABLE_NATIVE_JIT": values,
    }
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)


def _setting(name: str, default: str, allowed: Sequence[str]) -> str:
    given = os.environ.get(name, default)
    if given not in [*allowed]:
        sys.exit(f"{name} is {given!r}. Set it to one of {', '.join(allowed)}, or leave it unset.")
    return given
