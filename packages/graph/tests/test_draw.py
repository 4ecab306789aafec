import re
import shutil
from xml.etree import ElementTree

import pytest
import torch
from functorch.compile import min_cut_rematerialization_partition, nop
from torch._dynamo.backends.common import aot_autograd

from tightfit_graph import Dumper, draw_graph

needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def trace(dumper=None):
    """The graphs of a step that saves a product and recomputes its sine."""
    graphs = {}

    def partition(joint, inputs, **keywords):
        graphs["joint"] = dumper.joint(joint) if dumper else joint
        halves = min_cut_rematerialization_partition(joint, inputs, **keywords)
        graphs["forward"], graphs["backward"] = halves
        return halves

    def compiler(role):
        return dumper.compiler(role) if dumper else nop

    torch._dynamo.reset()
    backend = aot_autograd(
        fw_compiler=compiler("forward"), bw_compiler=compiler("backward"), partition_fn=partition
    )
    x = torch.randn(4, 4, requires_grad=True)
    torch.compile(lambda x: (x @ x).sin().cos(), backend=backend)(x).sum().backward()
    return graphs


@pytest.fixture(scope="module")
def graphs():
    return trace()


def marked(path, mark):
    return set(re.findall(rf'"(\w+)" \[label="[^"]*\\n[a-z ]*{mark}', path.read_text()))


@pytest.mark.parametrize("role", ["joint", "forward", "backward"])
def test_saved_and_recomputed_ops_are_marked(graphs, role, tmp_path):
    path = draw_graph(graphs[role], tmp_path / "graph.dot", backward=graphs["backward"])
    assert "mm" in marked(path, "saved")
    assert not {"sin", "cos", "tangents_1"} & marked(path, "saved")
    assert marked(path, "recomputed") == {"sin"}


def test_every_edge_is_drawn_and_details_can_be_left_out(graphs, tmp_path):
    joint = graphs["joint"]
    full = draw_graph(joint, tmp_path / "full.dot").read_text()
    assert full.count("->") == sum(len(node.all_input_nodes) for node in joint.graph.nodes)
    assert "float32[4, 4]\\ntest_draw.py:" in full
    assert "float32" not in draw_graph(joint, tmp_path / "bare.dot", details=False).read_text()


def test_the_dumper_draws_all_three_graphs(tmp_path):
    trace(Dumper(tmp_path))
    for role in ("joint", "forward", "backward"):
        assert "mm" in marked(tmp_path / "0" / role / "graph.dot", "saved")
    assert marked(tmp_path / "0" / "joint" / "graph.dot", "recomputed") == {"sin"}


@needs_graphviz
def test_the_default_format_is_svg(graphs, tmp_path):
    path = draw_graph(graphs["joint"], tmp_path / "joint", backward=graphs["backward"])
    assert path.name == "joint.svg"
    assert {"saved", "recomputed"} <= set(ElementTree.parse(path).getroot().itertext())


@needs_graphviz
def test_an_unknown_format_is_named(graphs, tmp_path):
    with pytest.raises(RuntimeError, match=r"could not draw \.docx"):
        draw_graph(graphs["joint"], tmp_path / "joint.docx")


def test_a_missing_graphviz_gets_the_install_command(graphs, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match="apt install graphviz"):
        draw_graph(graphs["joint"], tmp_path / "joint.svg")
