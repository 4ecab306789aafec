"""Compiles the stub against the torch that this Python holds."""

import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

LIBRARY = "libcuda.so.1"

_SOURCE = Path(__file__).with_name("null.c")
_TORCH_LIBRARIES = ("torch_cuda", "c10_cuda", "torch_python", "caffe2_nvrtc", "torch_cpu")
_LOADED_BY_NAME = ("cuInit", "cublasSgemm_v2", "cublasSgemmStridedBatched")
_ENTRY_POINT = re.compile(r"\b(?:cu[A-Z]|cuda|__cuda|cublas|cudnn)\w+")
_LEFT_TO_THE_REAL_LIBRARY = re.compile(
    r"^cuFile|GetError(Name|String)|LastErrorString|GetVersion$|CudartVersion|_t$"
)


class BuildError(RuntimeError):
    """This machine cannot have a null GPU. The message says why."""


def build() -> Path:
    """Returns the stub's folder. The stub is compiled once for each installation of torch."""
    site = Path(sysconfig.get_path("purelib"))
    headers = site / "nvidia/cu13/include"
    if not (headers.is_dir() and (site / "triton").is_dir()):
        raise BuildError(
            f"{site} holds no CUDA 13 build of torch with Triton. On Linux, PyPI's torch is one."
        )
    if missing := [tool for tool in ("gcc", "nm") if not shutil.which(tool)]:
        raise BuildError(f"{missing[0]} is not on PATH. Install gcc and binutils.")
    torch = (site / "torch/version.py").read_bytes()
    digest = hashlib.sha256(torch + _SOURCE.read_bytes() + Path(__file__).read_bytes()).hexdigest()
    folder = Path(tempfile.gettempdir(), f"tightfit-nullgpu-{os.getuid()}-{digest[:12]}")
    if not (folder / LIBRARY).exists():
        folder.mkdir(mode=0o700, exist_ok=True)
        _compile(site, headers, folder)
    return folder


def _compile(site: Path, headers: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        rest, draft = Path(scratch, "rest.c"), Path(scratch, LIBRARY)
        # What null.c does not define just succeeds.
        stubs = (f"__attribute__((weak)) int {name}(void) {{ return 0; }}" for name in _names(site))
        rest.write_text("\n".join(stubs))
        options = ["-w", "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-Wl,-soname,{LIBRARY}"]
        options += [f"-I{headers}", f"-I{site}/triton/backends/nvidia/include"]  # for crt/
        _run("gcc", *options, _SOURCE, rest, "-o", draft, "-ldl", "-lpthread")
        link = Path(scratch, "libcuda.so")  # Triton links its launcher against this name.
        link.symlink_to(LIBRARY)
        link.replace(folder / link.name)
        draft.replace(folder / LIBRARY)


def _names(site: Path) -> list[str]:
    """Every CUDA, cuBLAS and cuDNN function that torch or Triton calls."""
    libraries = (site / f"torch/lib/lib{name}.so" for name in _TORCH_LIBRARIES)
    symbols = _run("nm", "--dynamic", "--undefined-only", *libraries)
    imported = (line.split()[-1].partition("@")[0] for line in symbols.splitlines() if line)
    triton = re.findall(r"\bcu[A-Z]\w+", (site / "triton/backends/nvidia/driver.c").read_text())
    names = {*filter(_ENTRY_POINT.fullmatch, imported), *triton, *_LOADED_BY_NAME}
    return sorted(name for name in names if not _LEFT_TO_THE_REAL_LIBRARY.search(name))


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout
