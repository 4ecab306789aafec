"""Each distinct piece is lowered once, and its kernels are built only when they are wanted."""

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tightfit_regional import _torch
from tightfit_regional._inductor.store import Store
from tightfit_regional._pieces.outline import outline
from tightfit_regional._pieces.symbols import Symbols
from tightfit_regional._regional.lowering import generate


def piece(function, size=4, *, symbolic=False):
    mode = FakeTensorMode(shape_env=ShapeEnv())
    fake = mode.from_tensor(torch.ones(size), static_shapes=not symbolic)
    with mode:
        graph = make_fx(function)(fake).graph
    return outline([node for node in graph.nodes if node.op == "call_function"], Symbols(graph))


def test_only_equal_pieces_with_equal_settings_share_a_function():
    store = Store()

    def compiled(piece, settings=""):
        return store.compiled(piece, _torch.boxed, settings)

    first = compiled(piece(torch.sin))
    assert compiled(piece(torch.sin)) is first
    assert compiled(piece(torch.cos)) is not first
    assert compiled(piece(torch.sin, size=5)) is not first
    assert compiled(piece(torch.sin), "other settings") is not first


def test_symbols_of_two_traces_are_not_confused():
    store = Store()
    pieces = [piece(torch.sin, symbolic=True) for _ in range(2)]
    assert len({store.compiled(each, _torch.boxed, "") for each in pieces}) == 2


def test_the_kernels_of_the_chosen_pieces_are_built_as_one_library(monkeypatch):
    store, built, build = Store(), [], _torch.cpp_kernel
    monkeypatch.setattr(_torch, "cpp_kernel", lambda *args: built.append(args[1]) or build(*args))
    sin, cos, _ = (
        store.generated(piece(function), lambda graph: generate(graph, {}, "forward"))
        for function in (torch.sin, torch.cos, torch.erf)
    )
    functions = store.function(sin), store.function(cos)
    assert store.function(sin) is functions[0]
    assert not built
    store.build()
    x = torch.randn(4)
    torch.testing.assert_close([run([x])[0] for run in functions], [x.sin(), x.cos()])
    (library,) = built
    assert "erf" not in library
