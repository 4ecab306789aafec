"""`uv run nox` runs the default sessions; `uv run nox --list` shows the longer ones too."""

import tomllib
from pathlib import Path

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
# Tests are small, so two processes with one thread each beat one with two.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "KINETO_LOG_LEVEL": "6"}


def install(session: nox.Session, members: list[Path], *more: str, torch: str = TORCH) -> None:
    """The members, what they declare, and nothing else. Torch is pinned but not asked for."""
    pin = Path(session.create_tmp(), "torch.txt")
    pin.write_text(f"torch=={torch}.*\n")
    editable = [part for member in members for part in ("--editable", str(member))]
    session.install(*PINS, "--constraint", str(pin), *editable, *more)


def run_tests(session: nox.Session, member: Path, *options: str, torch: str = TORCH) -> None:
    needs = tomllib.loads((member / "pyproject.toml").read_text())["dependency-groups"]["test"]
    install(session, [member], *needs, "pytest-xdist", torch=torch)
    with session.chdir(member):
        parallel = ("--numprocesses", "2", "--dist", "worksteal")
        session.run("pytest", "-q", *parallel, *options, *session.posargs, env=ONE_THREAD)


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
    session.run("mypy", *(str(member / "src") for member in MEMBERS.values()))


for name, folder in MEMBERS.items():

    @nox.session(name=name)
    def alone(session: nox.Session, member: Path = folder) -> None:
        """One member's tests, with only its declared dependencies installed."""
        run_tests(session, member)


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
@nox.parametrize("torch", SUPPORTED_TORCH, ids=SUPPORTED_TORCH)
def versions(session: nox.Session, torch: str) -> None:
    """The members' default tests on each supported torch."""
    for member in MEMBERS.values():
        run_tests(session, member, torch=torch)


@nox.session(default=False)
def benchmark(session: nox.Session) -> None:
    """Side by side with the peers: `nox -s benchmark -- frontier --workload llama`."""
    install(session, [MEMBERS["bench"]])
    session.run("python", "-m", "tightfit_bench", *(session.posargs or ["frontier"]))
