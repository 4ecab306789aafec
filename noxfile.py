"""`uv run nox` runs the default sessions; `uv run nox --list` shows the longer ones too."""

import re
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import nox

nox.options.default_venv_backend = "uv"

TORCH = "2.16"
SUPPORTED_TORCH = ("2.11", "2.13", TORCH)
MEMBERS = {
    path.parent.name: path.parent
    for group in ("packages", "apps")
    for path in sorted(Path(group).glob("*/pyproject.toml"))
}
PINS = ("--constraint", "ci/constraints.txt")
PARALLEL = ("--numprocesses", "2", "--dist", "worksteal")
NO_NULL_GPU = 69  # the exit status of `nullgpu` where its stub cannot be built
# Tests are small, so two processes with one thread each beat one with two.
# Without bytecode, each process that a test starts would compile torch's source again.
# torch is stricter when `CI` is set, so the tests set it everywhere.
TEST_ENV = {
    "OMP_NUM_THREADS": "1",
    "KINETO_LOG_LEVEL": "6",
    "PYTHONDONTWRITEBYTECODE": "",
    "CI": "true",
}


def manifest(member: Path) -> dict[str, Any]:
    return tomllib.loads((member / "pyproject.toml").read_text())


def pins(session: nox.Session, torch: str = TORCH) -> tuple[str, ...]:
    pin = Path(session.create_tmp(), "torch.txt")
    pin.write_text(f"torch=={torch}.*\n")
    return *PINS, "--constraint", str(pin)


def test_needs(member: Path) -> list[str]:
    """Our own packages are taken from the checkout."""
    folders = {manifest(each)["project"]["name"]: each for each in MEMBERS.values()}
    needs = manifest(member)["dependency-groups"]["test"]
    return [f"--editable={folders[need]}" if need in folders else need for need in needs]


def install(session: nox.Session, members: list[Path], *more: str, torch: str = TORCH) -> None:
    """The members, what they declare, and nothing else. Torch is pinned but not asked for."""
    editable = [part for member in members for part in ("--editable", str(member))]
    session.install(*pins(session, torch), *editable, *more)


def run_tests(session: nox.Session, member: Path, *options: str, torch: str = TORCH) -> None:
    install(session, [member], *test_needs(member), "pytest-xdist", torch=torch)
    with session.chdir(member):
        session.run("pytest", "-q", *PARALLEL, *options, *session.posargs, env=TEST_ENV)


@nox.session
def lint(session: nox.Session) -> None:
    """Style on all code, and the boundaries between packages."""
    session.install(*PINS, "ruff", "import-linter")
    session.install("--no-deps", *(f"--editable={member}" for member in MEMBERS.values()))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports")


@nox.session
def types(session: nox.Session) -> None:
    """mypy, strict, on the source."""
    install(session, list(MEMBERS.values()), "mypy", "types-psutil", "types-PyYAML")
    sources = (str(member / "src") for member in MEMBERS.values())
    session.run("mypy", "--num-workers", "2", *sources)


for name, folder in MEMBERS.items():

    @nox.session(name=name)
    def alone(session: nox.Session, member: Path = folder) -> None:
        """One member's tests, with only its declared dependencies installed."""
        run_tests(session, member)


def run_cuda_tests(session: nox.Session, torch: str = TORCH) -> None:
    members = [each for each in MEMBERS.values() if has_cuda_tests(each)]
    needs = {need for member in members for need in test_needs(member)}
    install(session, members, *needs, "pytest-xdist", torch=torch)
    if reason := session.run("nullgpu", "-c", "", success_codes=[0, NO_NULL_GPU], silent=True):
        session.skip(str(reason).strip())
    env = TEST_ENV | {"NULL_GPU_COUNT": "2", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    for member in members:
        with session.chdir(member):
            options = ("-q", *(PARALLEL if member == MEMBERS["tightfit"] else ()), "-m", "cuda")
            session.run("nullgpu", "-m", "pytest", *options, *session.posargs, env=env)


def has_cuda_tests(member: Path) -> bool:
    return any("mark.cuda" in test.read_text() for test in member.glob("tests/*.py"))


@nox.session
def cuda(session: nox.Session) -> None:
    """The tests marked `cuda`, on the null GPU."""
    run_cuda_tests(session)


@nox.session(default=False)
def slow(session: nox.Session) -> None:
    """Every fault case under every policy and both compilers, and tests that start processes."""
    run_tests(session, MEMBERS["tightfit"], "-m", "slow")


@nox.session(default=False)
def trainers(session: nox.Session) -> None:
    """Real training loops. Downloads distilbert/distilgpt2 from huggingface.co."""
    install(session, [MEMBERS["tightfit"]], "transformers", "accelerate", "peft", "lightning")
    run_tests(session, MEMBERS["tightfit"], "-m", "trainers")


@nox.session(default=False)
def deepspeed(session: nox.Session) -> None:
    """ZeRO-3 on two CPU ranks."""
    install(session, [MEMBERS["tightfit"]], "deepspeed", "ninja", "setuptools")
    run_tests(session, MEMBERS["tightfit"], "-m", "deepspeed")


@nox.session(default=False)
def browser(session: nox.Session) -> None:
    """The report's page in headless Chromium, which must be on PATH or named by CHROMIUM."""
    session.install(*PINS, "playwright")
    run_tests(session, MEMBERS["report"], "-m", "browser")


@nox.session(default=False)
def wheels(session: nox.Session) -> None:
    """Outside the checkout: each package's wheel alone, then the app by pip and from git."""
    built = build_wheels(session)
    with tempfile.TemporaryDirectory() as outside:
        for member in (each for each in built if each.parent.name == "packages"):
            session.install("--exact", *pins(session), *with_siblings(member, built))
            readme = (member / "README.md").read_text()
            example = Path(outside, "example.py")
            example.write_text(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0])
            with session.chdir(outside):
                session.run("python", example.name, env=TEST_ENV)

        # uv leaves only torch and pip in place, so that pip has no gigabytes to unpack.
        session.install("--exact", *pins(session), "pip", "torch")
        session.run("python", "-m", "pip", "install", *with_siblings(MEMBERS["tightfit"], built))
        with session.chdir(outside):
            session.run("tightfit", "run", env=TEST_ENV)
            for line, needs in ("run llama", "transformers"), ("plan --html a.html", "matplotlib"):
                said = session.run("tightfit", *line.split(), success_codes=[2], silent=True)
                if f'pip install "{needs}' not in str(said):
                    session.error(f"tightfit {line} does not say how to install {needs}: {said}")

        session.install("--exact", *pins(session), "torch")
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
    run_cuda_tests(session, torch)


@nox.session(default=False)
def benchmark(session: nox.Session) -> None:
    """Side by side with the peers: `nox -s benchmark -- frontier --workload llama`."""
    install(session, [MEMBERS["bench"]])
    session.run("python", "-m", "tightfit_bench", *(session.posargs or ["frontier"]))
