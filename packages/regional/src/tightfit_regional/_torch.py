"""Every private torch name that this package uses."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.graph import _BoxedCodeGen

from tightfit_regional._compiler import Boxed


def boxed(graph: GraphModule) -> Boxed:
    """`graph` as Python code that takes one list and empties it."""
    graph.graph.set_codegen(_BoxedCodeGen())
    graph.recompile()

    def run(inputs: list[Any]) -> Sequence[Any]:
        outputs: Sequence[Any] = graph.forward(inputs)
        return outputs

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def as_boxed(run: Boxed) -> Boxed:
    """Tells AOTAutograd that `run` takes one list."""
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def is_view_op(target: Any) -> bool:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return False
    undeclared = ("aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes")
    return bool(target.is_view) or target._schema.name in undeclared


def is_functional_op(target: Any) -> bool:
    return (
        isinstance(target, torch._ops.OpOverload)
        and not target._schema.is_mutable
        and "c10d" not in target.namespace
        and target.namespace != "_dtensor"
        and target not in torch.fx.node._side_effectful_functions
    )


def is_functional_hop(target: Any) -> bool:
    """Whether `target` does nothing but run the graphs that it is given."""
    return isinstance(target, torch._ops.HigherOrderOperator) and target.name() in (
        "associative_scan",
        "cond",
        "flex_attention",
        "flex_attention_backward",
        "invoke_subgraph",
        "map_impl",
        "scan",
        "while_loop",
    )


def arguments(node: torch.fx.Node) -> dict[str, Any]:
    """An op's arguments by name, defaults included."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def argument_types(node: torch.fx.Node) -> dict[str, str]:
    """An op's argument types by name, as TorchScript spells them."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    return {argument.name: argument.type.annotation_str for argument in declared}


def aten_decompositions(names: Sequence[str]) -> dict[Any, Any]:
    from torch._decomp import get_decompositions

    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in names]))


def script(source: str, name: str) -> Any:
    """The function `name` of some TorchScript source. 2.16 has no public `torch.jit.script`."""
    names = {"torch": torch, "annotate": torch.jit.annotate, "Tensor": torch.Tensor}
    unit: Any = torch._C.CompilationUnit()
    unit.define(source, names.get)
    return unit.find_function(name)


def script_list(tensors: list[torch.Tensor]) -> Any:
    """A list that TorchScript receives by reference."""
    return torch._C.ScriptList(tensors)  # type: ignore[attr-defined]


def inductor_settings() -> Sequence[str]:
    """Every key of Inductor's config, nested ones with a dot."""
    from torch._inductor import config

    return list(config._config)  # type: ignore[attr-defined]


@contextmanager
def region_scope(values: Sequence[Any], configs: Mapping[str, Any]) -> Iterator[Any]:
    """Sets Inductor up for a part of a graph, and gives the fake mode of `values`."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.convert_frame import compile_lock
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.virtualized import V
    from torch._subclasses.fake_tensor import FakeTensor

    mode = next(value.fake_mode for value in values if isinstance(value, FakeTensor))
    # The whole graph's context would misdescribe this part's inputs, and collect its strides.
    with (
        compile_lock,
        tracing(TracingContext(mode)),
        V.set_fake_mode(mode),
        config.patch(dict(configs)),
        enable_python_dispatcher(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield mode


def inductor_decompositions() -> Any:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def compile_region(
    graph: GraphModule, inputs: Sequence[Any], strides: Sequence[Any], is_backward: bool
) -> Boxed:
    """Inductor's code for a decomposed graph, whose outputs will have exactly these strides."""
    from torch._inductor.compile_fx import compile_fx_inner

    output = graph.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(strides)))
    output.meta["original_output_strides"] = list(strides)
    compiled: Boxed = compile_fx_inner(graph, inputs, is_backward=is_backward)
    return compiled
