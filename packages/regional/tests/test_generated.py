"""The one reader of Inductor's code passes over nothing."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from tightfit_regional import _torch, compiler
from tightfit_regional._inductor import generated

SOURCE = """
cpp_0 = async_compile.cpp_pybinding([], "")
@triton_heuristics.pointwise()
@triton.jit
def triton_1(x): pass
def helper(x): pass
def call(args):
    x, = args
    assert_size_stride(x, (4,), (1,))
    with torch.cuda._DeviceGuard(0):
        buf0 = empty_strided_cpu((4,), (1,), torch.float32)
        cpp_0(x, buf0)
        del x
    if not (u0 >= 0):
        raise RuntimeError("u0")
    {}
    return (buf0,)
"""


def test_kernels_are_found_in_both_forms():
    assert generated.kernel_names(SOURCE.format("pass")) == ["cpp_0", "triton_1"]


@pytest.mark.parametrize(
    "line", ["if u0: buf1 = f()", "for i in u0: f()", "while u0: f()", "a, b = f()", "a[0] = f()"]
)
def test_a_statement_that_may_take_memory_is_never_dropped(line):
    kinds = [type(each).__name__ for each in generated.statements(SOURCE.format(line))]
    assert kinds == ["Receive", "Assign", "Launch", "Delete", "Unread", "Return"]


def test_a_timeline_names_a_branch_and_marks_its_gap():
    def forward(primals_1):
        return (torch.cond(primals_1.sum() > 0, torch.sin, torch.cos, [primals_1]),)

    with FakeTensorMode(shape_env=ShapeEnv()):
        x = torch.empty(8)
        graphs = make_fx(forward)(x), make_fx(lambda tangents_1: (tangents_1 * 2,))(x)
    with pytest.warns(UserWarning, match="cannot tell what this statement .*`if "):
        timeline = compiler("inductor").timeline(
            *graphs, num_fwd_outputs=1, sizes={}, workspace=lambda *call: 0
        )
    assert "?" in dict(timeline)


def test_code_that_inductor_does_not_show_is_an_error_unless_the_graph_calls_nothing():
    x = torch.ones(4)
    with pytest.raises(RuntimeError, match="memory is unknown"):
        _torch.generate(make_fx(lambda x: (x.sin(),))(x), lambda: None)
    assert _torch.generate(make_fx(lambda x: (x,))(x), lambda: None) == ("", None)


def test_building_the_compiler_changes_nothing_in_inductor():
    from torch._inductor import lowering

    before = set(lowering.lowerings)
    lowering.lowerings.pop(added := torch.ops.aten.addmm_.default, None)
    compiler("inductor")
    assert set(lowering.lowerings) == before - {added}
