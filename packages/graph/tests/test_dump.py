import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from functorch.compile import min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate

from tightfit_graph import Dumper, dump_graph, load_inputs

ROLES = ("joint", "forward", "backward")


def dumped_step(function, inputs, dumper, **options):
    def partition(joint, examples, **keywords):
        return min_cut_rematerialization_partition(dumper.joint(joint), examples, **keywords)

    torch._dynamo.reset()
    backend = aot_autograd(
        fw_compiler=dumper.compiler("forward"),
        bw_compiler=dumper.compiler("backward"),
        partition_fn=partition,
    )
    result = torch.compile(function, backend=backend, fullgraph=True, **options)(*inputs)
    return result, *torch.autograd.grad(result, inputs[0], torch.full_like(result, 0.5))


def script(folder):
    return runpy.run_path(str(folder / "graph.py"))


def rerun(folder):
    return script(folder)["forward"](*load_inputs(folder))


def weight():
    return torch.randn(4, 6).t()[1:].requires_grad_()


CASES = {
    "plain": lambda x: (x @ x.t()).sin(),
    "constants": lambda x: (x * torch.tensor([1.0, 2, 3, 4])).masked_fill(x > 9, float("-inf")),
    "tuples": lambda x: torch.nn.functional.layer_norm(x, (4,)).sort().values.double(),
    "branch": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.contiguous(),)),
    "data_dependent": lambda x: x[x > 0].exp(),
    "sizes": lambda x: x.flatten().exp() * x.shape[0],
}


@pytest.mark.parametrize("case", CASES)
def test_each_script_reproduces_its_graph_from_the_real_inputs(tmp_path, case):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        dumper = Dumper(tmp_path, inputs=True)
        result, gradient = dumped_step(CASES[case], [weight()], dumper, dynamic=case == "sizes")
    joint, forward, backward = (rerun(tmp_path / "0" / role) for role in ROLES)
    for outputs, expected in [(joint, result), (forward, result)]:
        assert torch.equal(outputs[0], expected)
    for outputs in (joint, backward):
        assert torch.equal([out for out in outputs if out is not None][-1], gradient)


@pytest.mark.parametrize("case", CASES)
def test_made_up_inputs_run_and_trace(tmp_path, case):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        _, gradient = dumped_step(
            CASES[case], [weight()], Dumper(tmp_path), dynamic=case == "sizes"
        )
    assert not list(tmp_path.rglob("primals*"))
    forward = tmp_path / "0" / "forward"
    torch.testing.assert_close(script(forward)["traced"]()(*load_inputs(forward)), rerun(forward))
    if case != "data_dependent":  # made-up masks do not select the made-up number of elements
        outputs = rerun(tmp_path / "0" / "backward")
        assert [out for out in outputs if out is not None][-1].shape == gradient.shape


def test_a_script_runs_in_a_new_process_without_tightfit(tmp_path):
    dumped_step(CASES["constants"], [weight()], Dumper(tmp_path / "before"))
    moved = (tmp_path / "before" / "0" / "backward").rename(tmp_path / "moved")
    assert "import tightfit" not in (moved / "graph.py").read_text()
    assert "from tightfit" not in (moved / "graph.py").read_text()
    done = subprocess.run([sys.executable, moved / "graph.py"], capture_output=True, text=True)
    assert "output 0: torch.float32 (5, 4)" in done.stdout, done.stderr


INPUTS = {
    "transposed": torch.randn(3, 5).t(),
    "sliced": torch.randn(6, 6)[2:, ::2],
    "expanded": torch.randn(3, 1).expand(3, 4),
    "channels_last": torch.randn(2, 3, 4, 4).to(torch.bfloat16, memory_format=torch.channels_last),
    "empty": torch.randn(0, 3),
    "no_dimensions": torch.tensor(7),
    "mask": torch.randn(4) > 0,
    "complex": torch.randn(3, dtype=torch.complex64),
}


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("real", [False, True])
def test_inputs_come_back_with_their_layout(tmp_path, name, real):
    x = INPUTS[name]
    graph = make_fx(lambda x: (x.clone(),), tracing_mode="fake")(x)
    Dumper(tmp_path, inputs=real).compiler("inference")(graph, [x])([x])
    (loaded,) = load_inputs(tmp_path / "0" / "inference")
    assert (loaded.dtype, loaded.shape, loaded.stride()) == (x.dtype, x.shape, x.stride())
    assert loaded.storage_offset() == x.storage_offset()
    assert torch.equal(loaded, x if real else load_inputs(tmp_path / "0" / "inference")[0])


def test_a_replayed_random_op_gets_a_valid_state(tmp_path):
    def function(state, x):
        return (
            torch._prims.rng_prims.run_with_rng_state(state, torch.ops.aten.rand_like.default, x),
        )

    dump_graph(make_fx(function)(torch.get_rng_state(), torch.ones(3)), tmp_path)
    assert rerun(tmp_path)[0].shape == (3,)


def test_annotations_survive(tmp_path):
    mark = {"compile_with_inductor": {"inductor_region": "a"}}

    def function(x):
        with annotate(mark):
            x = x.sin()
        return x.exp()

    dumped_step(function, [weight()], Dumper(tmp_path))
    nodes = script(tmp_path / "0" / "forward")["traced"]().graph.nodes
    assert [n.name for n in nodes if n.meta.get("custom") == mark] == ["sin"]


def test_a_function_that_cannot_be_imported_is_named_when_the_script_runs(tmp_path):
    def local(x):
        return x

    graph = make_fx(lambda x: x.sin(), tracing_mode="fake")(torch.ones(3))
    list(graph.graph.nodes)[1].target = local
    dump_graph(graph, tmp_path)
    with pytest.raises(RuntimeError, match=r"uses <function .*local"):
        rerun(tmp_path)


def test_a_second_run_never_overwrites_the_first(tmp_path):
    for _ in range(2):
        dumped_step(CASES["plain"], [weight()], Dumper(tmp_path))
    found = {path.parent.relative_to(tmp_path).parts for path in tmp_path.rglob("graph.py")}
    assert found == {(number, role) for number in "01" for role in ROLES}


def test_another_format_version_and_a_truncated_value_are_refused(tmp_path):
    dumped_step(CASES["plain"], [weight()], Dumper(tmp_path, inputs=True))
    folder = tmp_path / "0" / "forward"
    (folder / "primals_1.bin").write_bytes(b"1234")
    with pytest.raises(ValueError, match="has 4 bytes"):
        load_inputs(folder)
    (folder / "inputs.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        load_inputs(folder)


def test_the_readme_example_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    section = (Path(__file__).parents[1] / "README.md").read_text().split("## Inspecting graphs")[1]
    exec(section.split("```")[1].removeprefix("python"), {"__name__": __name__})
