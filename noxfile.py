"""`uv run nox` runs the default sessions; `uv run nox --list` shows the longer ones too."""

import os
import re
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import nox

nox.options.default_venv_backend = "none"

TORCH = "2.16"
SUPPORTED_TORCH = ("2.11", "2.13", TORCH)
# Those that need no torch come first and those that need transformers last, so that the shared
# environment changes little from one to the next.
ORDER = [
    "knapsack",
    "nullgpu",
    "graph",
    "remat",
    "report",
    "step",
    "regional",
    "partition",
    "chain",
    "graphtree",
    "measure",
    "adapters",
    "tightfit",
    "bench",
]
FOUND = {path.parent.name: path.parent for path in Path().glob("[ap]*/*/pyproject.toml")}
MEMBERS = {name: FOUND[name] for name in [*ORDER, *sorted(FOUND.keys() - ORDER)]}
PINS = ("--constraint", "ci/constraints.txt")
PARALLEL = ("--numprocesses", "2", "--dist", "worksteal")
NO_NULL_GPU = 69  # the exit status of `nullgpu` where its stub cannot be built
NO_TESTS = 5  # pytest's, for a file that has none of the kind
# Tests are small, so two processes with one thread each beat one with two.
# Without bytecode, each process that a test starts would compile torch's source again.
# torch is stricter when `CI` is set, so the tests set it everywhere.
TEST_ENV = {
    "OMP_NUM_THREADS": "1",
    "KINETO_LOG_LEVEL": "6",
    "PYTHONDONTWRITEBYTECODE": "",
    "CI": "true",
    "PYTHONPATH": str(Path("ci").absolute()),
    "PYTEST_PLUGINS": "light_gc",
}
NULL_ENV = TEST_ENV | {"NULL_GPU_COUNT": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
VALUES = MEMBERS["tightfit"] / "tests/test_cuda_values.py"
CudaRun = tuple[Sequence[Path], str, dict[str, str]]
"""One process on the null GPU: its test files, its marks and its settings."""


def manifest(member: Path) -> dict[str, Any]:
    return tomllib.loads((member / "pyproject.toml").read_text())


def pins(torch: str = TORCH) -> tuple[str, ...]:
    pin = Path(".nox", f"torch-{torch}.txt")
    pin.parent.mkdir(exist_ok=True)
    pin.write_text(f"torch=={torch}.*\n")
    return *PINS, "--constraint", str(pin)


def test_needs(member: Path) -> list[str]:
    """Our own packages are taken from the checkout."""
    folders = {manifest(each)["project"]["name"]: each for each in MEMBERS.values()}
    needs = manifest(member)["dependency-groups"]["test"]
    return [f"--editable={folders[need]}" if need in folders else need for need in needs]


def install(session: nox.Session, members: list[Path], *more: str, torch: str = TORCH) -> None:
    """Leaves the members, what they declare and `more`, and nothing else. Torch is only pinned.

    Sessions share one environment for each torch, and so its bytecode and its compiled headers.
    """
    folder = Path(".nox", f"torch-{torch}").absolute()
    if not folder.exists():
        session.run("uv", "venv", "--quiet", "--python", sys.executable, str(folder))
    session.env["VIRTUAL_ENV"] = str(folder)
    session.env["PATH"] = os.pathsep.join([str(folder / "bin"), os.environ["PATH"]])
    editable = [f"--editable={member}" for member in members]
    session.run("uv", "pip", "install", "--quiet", "--exact", *pins(torch), *editable, *more)


def python(session: nox.Session, *args: str, **options: Any) -> Any:
    return session.run(f"{session.env['VIRTUAL_ENV']}/bin/python", *args, **options)


def run_tests(
    session: nox.Session, member: Path, *options: str, more: Sequence[str] = (), torch: str = TORCH
) -> None:
    install(session, [member], *test_needs(member), *more, "pytest-xdist", torch=torch)
    with session.chdir(member):
        python(session, "-m", "pytest", "-q", *PARALLEL, *options, *session.posargs, env=TEST_ENV)


def install_null_gpu(session: nox.Session, torch: str = TORCH) -> str:
    """Installs what the CUDA tests need, and gives the command that runs Python on the null GPU."""
    members = [each for each in MEMBERS.values() if marked(each, "cuda") or marked(each, "card")]
    needs = {need for member in members for need in test_needs(member)}
    install(session, members, *needs, torch=torch)
    nullgpu = f"{session.env['VIRTUAL_ENV']}/bin/nullgpu"
    if reason := session.run(nullgpu, "-c", "", success_codes=[0, NO_NULL_GPU], silent=True):
        session.skip(str(reason).strip())
    return nullgpu


def run_cuda_tests(session: nox.Session, runs: Sequence[CudaRun], torch: str = TORCH) -> None:
    nullgpu = install_null_gpu(session, torch)

    def run(paths: Sequence[Path], marks: str, env: dict[str, str]) -> None:
        command = nullgpu, "-m", "pytest", "-q", "-m", marks, *map(str, paths), *session.posargs
        codes = [0, NO_TESTS]
        session.log(session.run(*command, env=NULL_ENV | env, silent=True, success_codes=codes))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda each: run(*each), runs))


def marked(member: Path, mark: str) -> list[Path]:
    return [f for f in sorted(member.glob("tests/*.py")) if f"mark.{mark}" in f.read_text()]


def for_sizes(kind: str) -> list[CudaRun]:
    """The tests marked `cuda`, a process for each file."""
    files = [file for member in reversed(MEMBERS.values()) for file in marked(member, "cuda")]
    return [([file], f"cuda and {kind}", {}) for file in files]


def for_values(paths: Sequence[Path], kind: str, capability: str = "90") -> CudaRun:
    return paths, f"card and {kind}", {"NULL_GPU_VALUES": "1", "NULL_GPU_SM": capability}


def default_cuda_runs() -> list[CudaRun]:
    app = [
        VALUES,
        *(VALUES.with_name(f"test_{x}.py") for x in ("triton_kernels", "unread_outputs")),
    ]
    quick = app, [MEMBERS["nullgpu"] / "tests"]
    return [*(for_values(paths, "not slow") for paths in quick), *for_sizes("not slow")]


@nox.session(venv_backend="uv")
def lint(session: nox.Session) -> None:
    """Style on all code, and the boundaries between packages and folders."""
    session.install(*PINS, "ruff", "import-linter")
    session.install("--no-deps", *(f"--editable={member}" for member in MEMBERS.values()))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")


for name, folder in MEMBERS.items():

    @nox.session(name=name)
    def alone(session: nox.Session, member: Path = folder) -> None:
        """One member's tests, with only its declared dependencies installed."""
        run_tests(session, member)


@nox.session
def cuda(session: nox.Session) -> None:
    """On the null GPU: the tests marked `cuda`, and a quick set of those that need values."""
    run_cuda_tests(session, default_cuda_runs())


@nox.session
def types(session: nox.Session) -> None:
    """mypy, strict, on the source."""
    install(session, list(MEMBERS.values()), "mypy", "types-psutil", "types-PyYAML")
    sources = (str(member / "src") for member in MEMBERS.values())
    python(session, "-m", "mypy", "--num-workers", "2", *sources)


@nox.session(default=False)
def slow(session: nox.Session) -> None:
    """The longer cases of each kind of test, and those that start processes."""
    run_tests(session, MEMBERS["tightfit"], "-m", "slow")
    run_tests(session, MEMBERS["bench"], "-m", "slow")
    run_cuda_tests(session, for_sizes("slow"))


@nox.session(default=False)
def values(session: nox.Session) -> None:
    """All the tests marked `card`, with emulated values, and the quick ones on older cards too."""
    members = [each for each in reversed(MEMBERS.values()) if marked(each, "card")]
    runs = [for_values([member / "tests"], "not trainers") for member in members]
    runs += [for_values([VALUES], "not slow", capability) for capability in ("75", "80", "89")]
    run_cuda_tests(session, runs)


@nox.session(default=False)
def trainers(session: nox.Session) -> None:
    """Real training loops. Downloads distilbert/distilgpt2 from huggingface.co."""
    run_tests(session, MEMBERS["tightfit"], "-m", "trainers", more=["lightning"])


@nox.session(default=False)
def deepspeed(session: nox.Session) -> None:
    """ZeRO-3 on two CPU ranks."""
    more = ["deepspeed", "ninja", "setuptools"]
    run_tests(session, MEMBERS["tightfit"], "-m", "deepspeed", more=more)


@nox.session(default=False)
def browser(session: nox.Session) -> None:
    """The report's page in headless Chromium, which must be on PATH or named by CHROMIUM."""
    run_tests(session, MEMBERS["report"], "-m", "browser", more=["playwright"])


@nox.session(default=False, venv_backend="uv")
def wheels(session: nox.Session) -> None:
    """Outside the checkout: each package's wheel alone, then the app by pip and from git."""
    built = build_wheels(session)
    with tempfile.TemporaryDirectory() as outside:
        for member in (each for each in built if each.parent.name == "packages"):
            session.install("--exact", *pins(), *with_siblings(member, built))
            readme = (member / "README.md").read_text()
            example = Path(outside, "example.py")
            example.write_text(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0])
            with session.chdir(outside):
                session.run("python", example.name, env=TEST_ENV)

        # uv leaves only torch and pip in place, so that pip has no gigabytes to unpack.
        session.install("--exact", *pins(), "pip", "torch")
        session.run("python", "-m", "pip", "install", *with_siblings(MEMBERS["tightfit"], built))
        with session.chdir(outside):
            session.run("tightfit", "run", env=TEST_ENV)
            for line, needs in ("run llama", "transformers"), ("plan --html a.html", "matplotlib"):
                said = session.run("tightfit", *line.split(), success_codes=[2], silent=True)
                if f'pip install "{needs}' not in str(said):
                    session.error(f"tightfit {line} does not say how to install {needs}: {said}")

        session.install("--exact", *pins(), "torch")
        committed = f"git+{Path.cwd().as_uri()}#subdirectory=apps/tightfit"
        with session.chdir(outside):
            session.install(committed)
            session.run("tightfit", "run", env=TEST_ENV)


def build_wheels(session: nox.Session) -> dict[Path, str]:
    """Each member's wheel, built from its source distribution."""
    built = {}
    for name, member in MEMBERS.items():
        if name == "nullgpu":  # for tests only
            continue
        folder = Path(session.create_tmp(), name).absolute()
        session.run(
            "uv", "build", "--quiet", "--clear", str(member), "-o", str(folder), external=True
        )
        (built[member],) = map(str, folder.glob("*.whl"))
    return built


def with_siblings(member: Path, built: dict[Path, str]) -> set[str]:
    """A member's wheel and those that it declares, so that no index is asked for our names."""
    needs = manifest(member)["project"]["dependencies"]
    siblings = (other for other in built if manifest(other)["project"]["name"] in needs)
    return {built[member]}.union(*(with_siblings(other, built) for other in siblings))


@nox.session(default=False)
@nox.parametrize("torch", SUPPORTED_TORCH, ids=SUPPORTED_TORCH)
def versions(session: nox.Session, torch: str) -> None:
    """The members' default tests, and those on the null GPU, on each supported torch."""
    for member in MEMBERS.values():
        run_tests(session, member, torch=torch)
    run_cuda_tests(session, default_cuda_runs(), torch)


@nox.session(default=False)
def benchmark(session: nox.Session) -> None:
    """Side by side with the peers: `nox -s benchmark -- frontier --workload llama`."""
    install(session, [MEMBERS["bench"]])
    python(session, "-m", "tightfit_bench", *(session.posargs or ["frontier"]))
