"""Which ops form which region. ATen stands in for Inductor here, so that many cases stay cheap."""

import random
import threading

import pytest
import torch
from aot_harness import aten_calls, compiled, leaf, peak, step
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate

from tightfit_regional import SettingsError, _torch, compiler
from tightfit_regional._regional import builder as _region_builder


@pytest.fixture
def pieces(monkeypatch):
    """The computing ops and the settings of each distinct piece, by role."""
    seen = {"forward": [], "backward": []}

    def lower(piece, configs, role):
        calls = (n.target for n in piece.graph.nodes if hasattr(n.target, "overloadpacket"))
        names = [op.overloadpacket.__name__ for op in calls if not _torch.is_view_op(op)]
        seen[role].append((" ".join(names), configs) if configs else " ".join(names))
        return _torch.boxed(piece)

    monkeypatch.setattr(_region_builder, "lower", lower)
    return seen


def region(name=None, **configs):
    named = {} if name is None else {"inductor_region": name}
    return annotate({"compile_with_inductor": {**named, "inductor_configs": configs}})


def run(function, **options):
    x = leaf(4, 4)
    ours = step(compiled(function, compiler("regional", **options)), x)
    torch.testing.assert_close(ours, step(function, x), rtol=0, atol=0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh())

    def forward(self, x):
        return x + self.mlp(x).softmax(-1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for layer in self.layers[:3]:
            x = layer(x)
        return x.exp()


def test_a_graph_without_marks_has_no_region(pieces):
    run(Model())
    assert pieces == {"forward": [], "backward": []}


def test_the_key_alone_marks(pieces):
    def function(x):
        with annotate({"compile_with_inductor": 0}):
            return x.sin()

    run(function)
    assert pieces["forward"] == ["sin"]


def test_differently_named_regions_never_merge(pieces):
    def function(x):
        with region("a"):
            x = x.sin()
        with region("b"):
            x = x.exp()
        with region("b"):
            return x.tanh()

    run(function)
    assert pieces["forward"] == ["sin", "exp tanh"]


def test_a_region_that_an_unmarked_op_interrupts_is_two_pieces(pieces):
    def function(x):
        with region():
            y = x.sin()
        z = y.exp()
        with region():
            return y * z

    run(function)
    assert pieces["forward"] == ["sin", "mul"]


def test_a_value_computed_again_starts_a_new_piece(pieces):
    graph = make_fx(lambda x: (x.sin().exp() * x.sin(),), tracing_mode="fake")(torch.ones(4))
    for node in graph.graph.nodes:
        node.meta.update(custom={"compile_with_inductor": {}}, tightfit_recomputed=True)
    compiler("regional")(graph, [])
    assert pieces["forward"] == ["sin exp", "sin mul"]


@pytest.mark.parametrize(
    ("rule", "forward", "backward"),
    [
        ({"modules": ["layers.*"]}, "mm tanh _softmax add", None),
        ({"modules": ["*.mlp"]}, "mm tanh", "tanh_backward mm mm add"),
        ({"modules": ["layers.1.mlp.1"]}, "tanh", "tanh_backward"),
        ({"ops": ["aten.tanh"]}, "tanh", "tanh_backward"),
        ({"ops": ["softmax"]}, "_softmax", "_softmax_backward_data"),
        ({"modules": ["layers.0"], "ops": ["tan?"]}, "tanh", "tanh_backward"),
    ],
)
def test_rules_choose_ops_and_their_backward(pieces, rule, forward, backward):
    run(Model(), regions=[rule])
    assert pieces["forward"] == [forward]
    assert pieces["backward"] == [backward or "_softmax_backward_data tanh_backward mm mm add"]


def test_an_earlier_rule_wins_and_a_rules_settings_win_over_the_compilers(pieces):
    regions = [
        {"ops": ["tanh"], "name": "first", "inductor_configs": {"debug": True}},
        {"modules": ["*.mlp"]},
    ]
    run(Model(), regions=regions, inductor_configs={"debug": False})
    assert pieces["forward"] == [("mm", {"debug": False}), ("tanh", {"debug": True})]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"modules": ["layers.0.mpl"]}, r"'layers.0.mpl' of regions\[0\].*Nearest: .*layers.0.mlp"),
        ({"ops": ["tanh", "sofmax"]}, r"op pattern 'sofmax'.*Nearest: softmax"),
        ({"modules": ["*.mlp"], "ops": ["exp"]}, r"op pattern 'exp'"),
    ],
)
def test_a_pattern_that_matches_nothing_is_an_error(pieces, rule, message):
    with pytest.raises(SettingsError, match=message):
        run(Model(), regions=[rule])


def test_a_pattern_may_match_only_after_a_graph_break(pieces):
    def function(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.tanh()

    regional = compiler("regional", regions=[{"ops": ["tanh"]}])
    step(compiled(function, regional, fullgraph=False), leaf(4))
    assert pieces["forward"] == ["tanh"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inductor_configs": {"max_autotun": True}}, "'max_autotun'.*Did you mean 'max_autotune'"),
        (
            {"regions": [{"ops": ["mm"], "inductor_configs": {"triton": 1}}]},
            r"'triton'.*regions\[0",
        ),
        ({"regions": [{}]}, "chooses nothing"),
        ({"regions": [{"module": ["a"]}]}, "keys from"),
        ({"regions": [{"modules": "layers.*"}]}, "list of strings"),
    ],
)
def test_bad_options_are_refused_before_tracing(options, message):
    with pytest.raises(SettingsError, match=message):
        compiler("regional", **options)


def test_an_unknown_key_in_an_annotation_is_named():
    def function(x):
        with annotate({"compile_with_inductor": {"inductor_configs": {"triton.cudagraph": 1}}}):
            return x.sin()

    with pytest.raises(Exception, match=r"'triton\.cudagraph'.*'triton\.cudagraphs'"):
        run(function)


@pytest.mark.parametrize("name", [None, "a"])
def test_settings_in_conflict_are_named(name):
    def function(x):
        with region(name, debug=True):
            x = x.sin()
        with region(name, debug=False):
            return x.exp()

    with pytest.raises(Exception, match="conflict: 'debug' is both True and False"):
        run(function)


def test_settings_of_one_region_add_up(pieces):
    def function(x):
        with region("a", debug=True):
            x = x.sin()
        with region("a", dce=True):
            return x.cos().exp()

    run(function)
    assert pieces["forward"] == [("sin cos exp", {"debug": True, "dce": True})]


def test_unnamed_regions_that_are_apart_may_differ(pieces):
    def function(x):
        with region(debug=True):
            x = x.sin()
        x = x.exp()
        with region(debug=False):
            return x.sin()

    run(function)
    assert pieces["forward"] == [("sin", {"debug": True}), ("sin", {"debug": False})]


def test_pieces_that_differ_in_a_constant_or_a_layout_are_not_shared(pieces):
    def function(x):
        with region("a"):
            x = x * 2
        with region("b"):
            x = x * 3
        with region("c"):
            return x.t() * 3

    run(function)
    assert pieces["forward"] == ["mul"] * 3


def test_the_toolchain_warms_up_once_and_never_outlives_tracing(monkeypatch):
    threads = []

    def build():
        threads.append(threading.current_thread())
        raise OSError("no C++ compiler")

    monkeypatch.setattr(_torch, "empty_kernel_builder", lambda: build)
    monkeypatch.setattr(_torch, "has_built_cpp", lambda: False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    regional = compiler("regional", regions=[{"ops": ["sin"]}])
    for _ in range(2):
        with regional.tracing():
            pass
    (thread,) = threads
    assert not thread.is_alive()


def test_a_graph_without_traced_values_is_refused():
    graph = torch.fx.symbolic_trace(lambda x: torch.ops.aten.sin.default(x))
    list(graph.graph.nodes)[1].meta["custom"] = {"compile_with_inductor": {}}
    with pytest.raises(ValueError, match=r"no meta\['val'\]"):
        compiler("regional")(graph, [])


OPS = (
    lambda a, b: a + b,
    lambda a, b: a @ b,
    lambda a, b: a.sin(),
    lambda a, b: a.t(),
    lambda a, b: a[:1].expand(16, 16),
    lambda a, b: torch.cat(a.split(8)[::-1]),
    lambda a, b: a.sort().values,
    lambda a, b: a.clone().add_(b),
    lambda a, b: a * torch.rand_like(b),
)


@pytest.mark.parametrize("seed", range(25))
def test_any_marking_keeps_the_values_the_order_and_the_peak(pieces, seed):
    def program(x):
        dice, values = random.Random(seed), [x]
        for _ in range(25):
            values.append(dice.choice(OPS)(dice.choice(values[-4:]), dice.choice(values)))
        return tuple(dice.sample(values, 4))

    x, dice, name = leaf(16, 16).detach(), random.Random(seed), None
    plain, marked = (make_fx(program, tracing_mode="fake")(x) for _ in range(2))
    for node in marked.graph.nodes:
        name = dice.choice([None, "a", "b"]) if dice.random() < 0.25 else name
        if name:
            node.meta["custom"] = {"compile_with_inductor": {"inductor_region": name}}
    ours, aten = compiler("regional")(marked, [x]), compiler("eager")(plain, [x])

    def results(graph):
        torch.manual_seed(0)
        return graph([x])

    def order(graph):
        computing = {"add", "mm", "sin", "cat", "sort", "clone", "add_", "mul", "rand_like"}
        return [call for call in aten_calls(lambda: graph([x])) if call in computing]

    torch.testing.assert_close(results(ours), results(aten), rtol=0, atol=0, check_stride=True)
    assert order(ours) == order(aten)
    assert peak(lambda: ours([x])) <= peak(lambda: aten([x]))
