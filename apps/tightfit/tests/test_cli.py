import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tightfit._cli.commands import app
from tightfit._spec.model import load_spec

ROOT = Path(__file__).parents[3]
EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))

WORKLOADS = """
import sys, time
import torch
from torch import nn
from torch.nn import functional


class Layer(nn.Linear):
    def forward(self, x):
        return functional.gelu(super().forward(x)).sin()


class Net(nn.Module):
    def __init__(self, *tail):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Sequential(Layer(16, 16)) for _ in range(4)), *tail)

    def forward(self, x):
        return (self.layers(x) - 1).square().mean()


def plain(*tail):
    print("a line from the workload")
    return Net(*tail), torch.randn(4096, 16)


def dropout():
    return plain(nn.Dropout(0.5))


class Unfaithful(nn.Module):
    def forward(self, x):
        return x * 2 if torch.compiler.is_compiling() else x


def unfaithful():
    return plain(Unfaithful())


class TooBigForEager(nn.Module):
    def forward(self, x):
        if not torch.compiler.is_compiling():
            raise torch.OutOfMemoryError("no room")
        return x


def too_big():
    return plain(TooBigForEager())


def mismatched():
    return Net(), torch.randn(8, 3)


def huge():
    model = nn.Sequential(*(nn.Sequential(Layer(2**18, 2**18)) for _ in range(4)))
    net = Net()
    net.layers = model
    return net.to(torch.bfloat16), torch.randn(2**21, 2**18).bfloat16()


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Net().layers, Net()

    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)


def broken():
    return Broken(), torch.randn(4096, 16)


class Branching(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def branching():
    return Branching(), torch.randn(8, 16)


def stuck():
    print("waiting", file=sys.stderr, flush=True)
    time.sleep(120)
"""
BRANCH = WORKLOADS[: WORKLOADS.index("x.sum() > 0")].count("\n") + 1
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    (folder / "net.py").write_text(WORKLOADS)
    (folder / "eager.yaml").write_text("compile: {compiler: eager}")
    (folder / "whole.yaml").write_text("compile: {compiler: eager}\nremat: {blocks: never}")
    (folder / "typo.yaml").write_text("remat:\n  budgt: 1GiB\n")
    (folder / "setting.yaml").write_text("compile: {inductor_configs: {max_autotun: true}}")
    (folder / "pattern.yaml").write_text("compile: {compiler: regional, regions: [{ops: glu}]}")
    return folder


@pytest.fixture
def tightfit(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def invoke(line, *more):
        return CliRunner().invoke(app, [*line.split(), *more], catch_exceptions=False)

    yield invoke
    if "torch" in sys.modules:
        sys.modules["torch"].compiler.reset()


def command(*arguments, prelude=""):
    return [
        sys.executable,
        "-c",
        f"{prelude}\nfrom tightfit._cli.commands import main; main()",
        *arguments,
    ]


@pytest.mark.parametrize(
    ("arguments", "status", "shown"),
    [
        (["--help"], 0, "compare"),
        (["schema", "--json"], 0, "max_recompute"),
        (["run", "--spec", "typo.yaml"], 2, "typo.yaml:2: remat.budgt: unknown key"),
    ],
)
def test_quick_answers_need_no_torch(folder, arguments, status, shown):
    without_torch = "import sys; sys.modules['torch'] = None"
    done = subprocess.run(
        command(*arguments, prelude=without_torch), cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == status
    assert shown in (done.stderr if status else done.stdout)
    assert "Traceback" not in done.stderr


def test_the_schema_offers_the_installed_stages(tightfit):
    remat = json.loads(tightfit("schema").stdout)["$defs"]["RematSpec"]
    assert {"peak", "min_cut", "save_all"} <= set(remat["properties"]["policy"]["enum"])
    assert remat["additionalProperties"] is False


def test_the_help_names_every_built_in_workload(tightfit):
    from tightfit_measure import WORKLOADS

    text = tightfit("run --help").stdout
    assert [name for name in WORKLOADS if name not in text] == []


@pytest.mark.parametrize(
    ("line", "kind", "cause"),
    [
        ("run --budget 0.5", "SpecError", "50% or 0.5GiB"),
        ("compare --spec absent.yaml", "SpecError", "absent.yaml: no such file"),
        ("run net.py:plain --spec setting.yaml", "SpecError", "Did you mean 'max_autotune'"),
        (
            "run net.py:plain --spec pattern.yaml",
            "SpecError",
            "'glu' of regions[0] matches nothing",
        ),
        ("run lama", "WorkloadError", "Did you mean 'llama'"),
        ("run --device tpu", "WorkloadError", "Use cpu"),
        ("run net.py:mismatched", "WorkloadError", "fails without tightfit"),
        ("plan net.py:mismatched", "WorkloadError", "fails without tightfit"),
        ("plan net.py:branching", "WorkloadError", f"net.py:{BRANCH}: "),
        ("plan --html absent/plan.html", "OutputError", "cannot be written"),
        ("plan --html .", "OutputError", "not a plain file"),
    ],
)
def test_bad_input_exits_with_2_and_its_cause(tightfit, line, kind, cause):
    result = tightfit(line, "--json")
    assert result.exit_code == 2
    assert cause in result.stderr
    assert json.loads(result.stdout)["error"]["type"] == kind


def test_the_manuals_workload_trains_at_half_the_peak_unless_told_otherwise(tightfit, folder):
    example = (ROOT / "docs" / "cli.md").read_text().partition("```python")[2].partition("```")[0]
    (folder / "mine.py").write_text(example + "print('a line from the workload')")
    result = tightfit("run mine.py:make --spec eager.yaml --json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["ok"], found["spec"]["remat"]["budget"]) == (0, True, "50%")
    assert 0 < found["tightfit"]["peak"] <= found["budget"] < 0.6 * found["eager"]["peak"]
    assert found["predicted_peak"] == found["report"]["predicted_peak"] <= found["budget"]
    assert found["gradients"]["matches"] is True
    first, second, third = found["losses"]
    assert first > second > third
    assert "compiling" in result.stderr
    assert "a line from the workload" in result.stderr


def test_a_budget_below_the_floor_exits_with_1_and_the_floor_then_works(tightfit):
    line = "run net.py:plain --spec eager.yaml --steps 1 --json --budget"
    refused = tightfit(line, "2KiB")
    assert refused.exit_code == 1
    assert "BudgetError" in refused.stderr
    floor = json.loads(refused.stdout)["error"]["floor"]
    found = json.loads(tightfit(line, str(floor)).stdout)
    assert found["ok"]
    assert found["tightfit"]["peak"] <= found["budget"] == floor


def test_with_dropout_gradients_are_compared_with_it_off(tightfit):
    result = tightfit("run net.py:dropout --spec eager.yaml --budget 70% --steps 1")
    assert result.exit_code == 0
    assert "match eager with dropout off" in result.stdout
    for label in ("Budget", "Predicted peak", "Measured peak", "vs eager"):
        assert label in result.stdout


def test_other_gradients_than_eagers_exit_with_1(tightfit):
    result = tightfit("run net.py:unfaithful --spec whole.yaml --budget 100% --steps 1")
    assert result.exit_code == 1
    assert "Gradients differ" in result.stderr


def test_a_peak_over_the_budget_exits_with_1(tightfit, monkeypatch):
    import torch

    import tightfit_measure

    real_peak = tightfit_measure.peak

    def peak_with_a_leak(steps, device):
        return real_peak(lambda: (torch.empty(2**22, device=device), steps()), device)

    monkeypatch.setattr(tightfit_measure, "peak", peak_with_a_leak)
    result = tightfit("run net.py:plain --spec eager.yaml --budget 8MiB --steps 1 --json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["broken"][0].startswith("Over budget")


def test_a_step_that_eager_cannot_fit_still_runs(tightfit):
    result = tightfit("run net.py:too_big --spec whole.yaml --budget 100% --steps 1")
    assert result.exit_code == 0
    assert "not compared: eager is out of memory" in result.stdout


def test_compare_measures_each_peer_on_the_same_step(tightfit):
    result = tightfit("compare net.py:plain --spec eager.yaml --dial 0 --steps 1 --json")
    found = json.loads(result.stdout)
    stock, dial, blocks = found["peers"]
    assert result.exit_code == 0
    assert [stock["name"], blocks["name"]] == ["torch.compile", "block checkpointing"]
    assert found["eager"]["flops"] == stock["flops"] < dial["flops"]
    assert blocks["peak"] < found["eager"]["peak"]
    assert all(row["time_ratio"] > 0 for row in [*found["peers"], found["tightfit"]])


@pytest.mark.parametrize("workload", ["dropout", "broken"])
@pytest.mark.slow_after(1)
def test_plan_predicts_what_run_then_holds(tightfit, workload):
    line = f"net.py:{workload} --spec whole.yaml --budget 70% --json"
    planned, ran = (json.loads(tightfit(f"{verb} {line}").stdout) for verb in ("plan", "run"))
    assert (planned["ok"], planned["workspace"]) == (True, "measured")
    for key in "budget", "predicted_peak":
        assert planned[key] == ran[key]
    assert planned["report"]["parameter_bytes"] == ran["report"]["parameter_bytes"] > 0
    assert planned["floor"] < ran["tightfit"]["peak"] <= planned["budget"]


@pytest.mark.parametrize("workload", ["plain", "broken"])
@pytest.mark.slow_after(1)
def test_plan_predicts_the_chain_that_run_then_holds(tightfit, workload):
    line = f"net.py:{workload} --spec eager.yaml --budget 2600KiB --json"
    planned, ran = (json.loads(tightfit(f"{verb} {line}").stdout) for verb in ("plan", "run"))
    for key in "name", "activations", "input", "held_bytes":
        one, other = ([link[key] for link in each["report"]["chain"]] for each in (planned, ran))
        assert one == other != []
    assert planned["floor"] < ran["tightfit"]["peak"] <= planned["predicted_peak"]


@pytest.mark.parametrize(("spec", "own"), [("eager", "a chain of blocks"), ("whole", "Gap")])
def test_plan_allocates_nothing_and_writes_the_page(tightfit, tmp_path, spec, own):
    page = tmp_path / "plan.html"
    result = tightfit(f"plan net.py:huge --spec {spec}.yaml --budget 80% --html", str(page))
    assert result.exit_code == 0
    for fact in "those of cpu", "parameters 512.00 GiB", "estimated", "Floor", own, "net.py:":
        assert fact in result.stdout
        assert fact in page.read_text()
    assert list(tmp_path.iterdir()) == [page]


@pytest.mark.parametrize("spec", ["eager", "whole"])
def test_plan_shows_the_floor_when_the_budget_is_below_it_and_the_floor_then_fits(tightfit, spec):
    line = f"plan net.py:plain --spec {spec}.yaml --json --budget"
    refused = tightfit(line, "2KiB")
    found = json.loads(refused.stdout)
    assert (refused.exit_code, found["ok"], found["budget"]) == (1, False, 2048)
    assert found["broken"][0] in refused.stderr
    assert found["predicted_peak"] == found["floor"]
    assert bool(found["report"]["chain"]) == (spec == "eager")
    assert tightfit(line, str(found["floor"])).exit_code == 0


def test_plan_takes_a_total_and_gives_one_floor(tightfit):
    line = "plan net.py:plain --spec whole.yaml --json --total"
    found = json.loads(tightfit(line, "1GiB").stdout)
    assert (found["ok"], found["report"]["footprint"]["total"]) == (True, 2**30)
    assert found["floor"] == found["report"]["graphs"][0]["frontier"][-1]["peak"]
    refused = tightfit(line, "2KiB")
    assert (refused.exit_code, "the total is 2.0 KiB" in refused.stderr) == (1, True)
    assert tightfit(line, "1GiB", "--budget", "min").exit_code == 2


def test_an_automatic_budget_leaves_room_for_the_parameters_not_yet_allocated(tightfit):
    found = json.loads(tightfit("plan net.py:huge --spec eager.yaml --budget auto --json").stdout)
    assert (found["ok"], found["budget"]) == (False, 0)


def test_ctrl_c_while_the_page_is_written_leaves_the_old_one(tightfit, tmp_path, monkeypatch):
    page, write = tmp_path / "plan.html", Path.write_text
    page.write_text("old")

    def interrupted(path, text, **options):
        write(path, text[: len(text) // 2] if path.name == page.name else text, **options)
        if path.name == page.name:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_text", interrupted)
    result = tightfit("plan net.py:plain --spec eager.yaml --budget min --html", str(page))
    assert (result.exit_code, result.stdout) == (130, "")
    assert (list(tmp_path.iterdir()), page.read_text()) == ([page], "old")


def test_the_page_asks_for_its_extra_before_any_work(tightfit, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = tightfit("plan net.py:stuck --html plan.html")
    assert result.exit_code == 2
    assert 'pip install "matplotlib' in result.stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_an_8b_llama_is_planned_in_under_4_gib(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    line = "--batch-size 1 --length 8192 --budget 24GiB --device cpu --json"
    at_exit = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    output = subprocess.check_output(
        command("plan", f"hf:{tmp_path}", *line.split(), prelude=at_exit), text=True
    )
    found, _ = json.JSONDecoder().raw_decode(output)
    assert found["report"]["parameter_bytes"] == 2 * 8_030_261_248
    assert found["report"]["parameter_bytes"] < found["floor"] < found["predicted_peak"]
    assert int(re.search(r"VmHWM:\s+(\d+) kB", output)[1]) < 4 * 2**20


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
@pytest.mark.slow_after(2)
def test_each_example_spec_trains(folder, example, monkeypatch):
    import tightfit
    from tightfit_measure import check_gradients, load_workload

    monkeypatch.setattr(sys, "path", sys.path.copy())
    workload = load_workload(f"{folder / 'net.py'}:plain")
    spec = load_spec(example).model_dump(exclude_unset=True)
    spec.setdefault("compile", {"compiler": "eager"})  # far quicker, where the example has no say
    assert check_gradients(workload, tightfit.compile(workload.loss_function(), spec)).matches


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_exits_with_130_and_no_traceback(folder):
    as_in_a_terminal = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with subprocess.Popen(
        command("run", "net.py:stuck", "--json", prelude=as_in_a_terminal),
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert "waiting\n" in iter(process.stderr.readline, "")
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    assert (process.returncode, output, errors) == (130, "", "Interrupted.\n")
