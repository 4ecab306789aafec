"""Runs the manual's examples, which assert what their pages claim."""

import re
import runpy
from pathlib import Path

import pytest
import yaml

import tightfit

ROOT = Path(__file__).parents[3]
DOCS = ROOT / "docs"
# The examples of cli.md and distributed.md run beside the tests of their subjects.
PAGES = [
    "fitting",
    "getting-started",
    "memory",
    "migrating",
    "reports",
    "internals/policies",
    "internals/stages",
]
PAGES_OF_FRAGMENTS = ["internals/compilers", "internals/graph-trees"]
DOCUMENTS = sorted(
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/**/*.md", "apps/*/README.md", "packages/*/README.md")
    for path in ROOT.glob(pattern)
)
WHAT_FRAGMENTS_ASSUME = """
import types, torch, tightfit
model = function_or_module = torch.nn.Linear(2, 2)
self, x = types.SimpleNamespace(mlp=model), torch.ones(2)
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


@pytest.fixture
def run(fresh, tmp_path, monkeypatch):
    """Runs examples as one script, so that a failure shows its line."""

    def run(*examples):
        assert examples
        script = tmp_path / "example.py"
        script.write_text("\n".join(examples))
        return runpy.run_path(str(script))

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_examples_run_in_order(run, page):
    run(*blocks(page, "python"))


@pytest.mark.parametrize("page", PAGES_OF_FRAGMENTS)
def test_a_pages_fragments_are_calls_that_tightfit_accepts(run, page):
    run(WHAT_FRAGMENTS_ASSUME, *blocks(page, "python"))


@pytest.mark.trainers
def test_the_lightning_loop_runs(run):
    run(blocks("trainers", "python")[-1])


@pytest.mark.trainers
@pytest.mark.usefixtures("fresh")
def test_the_fine_tuning_example_learns_within_its_total(monkeypatch):
    def run(*options):
        monkeypatch.setattr("sys.argv", ["finetune_sft.py", "--epochs", "2", *options])
        names = runpy.run_path(str(ROOT / "examples" / "finetune_sft.py"))
        logs = names["trainer"].state.log_history
        return [log["loss"] for log in logs if "loss" in log], names["model"]

    (plain, _), (losses, model) = run("--total", "none"), run("--compiler", "eager")
    report = tightfit.report(model)
    assert losses == pytest.approx(plain, rel=1e-3)
    assert losses[-1] < 0.9 * losses[0]
    assert report.predicted_peak <= report.budget < 300 * 2**20


@pytest.mark.parametrize("document", DOCUMENTS)
def test_a_documents_specs_load_and_its_links_lead_somewhere(document):
    path = ROOT / document
    for text in re.findall(r"```yaml\n(.*?)```", path.read_text(), re.DOTALL):
        tightfit.PipelineSpec(**yaml.safe_load(text))
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(path)):
        target = path.parent / (file or path.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_users_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in DOCS.glob("*.md")) <= 12_000
