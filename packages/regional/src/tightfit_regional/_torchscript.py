"""The `torchscript` compiler: the legacy JIT, for the runs of ops that it can express.

Each run is written out as TorchScript source with every argument typed from the op's schema,
so the JIT picks the overload that was traced. Everything else stays in the Python around it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tightfit_regional import _torch
from tightfit_regional._compiler import Boxed, Compiler, Role
from tightfit_regional._nodes import leaves, traced
from tightfit_regional._pieces.outline import outline, replace
from tightfit_regional._pieces.runs import runs
from tightfit_regional._pieces.symbols import Symbols

# These are decomposed, because the JIT fuses arithmetic but not activation functions.
_ACTIVATIONS = ("elu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu")
_BACKWARDS = (*_ACTIVATIONS, "gelu", "sigmoid", "silu", "tanh", "threshold", "cudnn_batch_norm")
_OTHERS = ("conj_physical", "cudnn_batch_norm", "detach", "is_same_size", "masked_fill")

_SCALAR_TYPES = (
    ((bool, torch.SymBool), "bool"),
    ((int, torch.SymInt), "int"),
    ((float, torch.SymFloat), "float"),
)
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)


class TorchScript(Compiler):
    def decompositions(self) -> Mapping[Any, Callable[..., Any]]:
        backwards = (f"{name}_backward" for name in _BACKWARDS)
        return _torch.aten_decompositions((*_ACTIVATIONS, *backwards, *_OTHERS))

    def compile(self, graph: GraphModule, inputs: Sequence[Any], role: Role) -> Boxed:
        symbols = Symbols(graph.graph)
        scripted: dict[str, Boxed] = {}
        for ops in list(runs(graph, _scriptable)):
            piece = outline(ops, symbols)
            source = _source(piece.body)
            if source not in scripted:
                kinds = [_type(node) for node in piece.body.find_nodes(op="placeholder")]
                scripted[source] = _caller(_torch.script(source, "piece"), kinds)
            replace(piece, scripted[source])
        return _torch.boxed(graph)


def _scriptable(node: Node) -> bool | None:
    """True if the JIT can run `node`, and otherwise None.

    An op that reads no tensor is left out: the JIT would fold it into one constant for all steps.
    """
    if getattr(node.target, "namespace", None) != "aten":
        return None
    reads_tensor = any(_type(source) == "Tensor" for source in node.all_input_nodes)
    complete = all(leaf is not None for leaf in leaves(traced(node)))
    plain = not any(
        isinstance(leaf, complex) for leaf in leaves([node.args, *node.kwargs.values()])
    )
    return True if reads_tensor and complete and plain else None


def _caller(function: Callable[..., Any], kinds: Sequence[str]) -> Boxed:
    def run(inputs: list[Any]) -> Sequence[Any]:
        scalars = [value for value, kind in zip(inputs, kinds, strict=True) if kind != "Tensor"]
        # Python holds a call's arguments until it returns, but the script can empty this list.
        tensors = _torch.script_list([v for v in reversed(inputs) if isinstance(v, torch.Tensor)])
        inputs.clear()
        outputs: Sequence[Any] = function(tensors, *scalars)
        return outputs

    return run


def _source(body: Graph) -> str:
    parameters, lines = ["tensors: List[Tensor]"], []
    for node in body.nodes:
        if node.op == "placeholder" and _type(node) == "Tensor":
            lines.append(f"{node.name} = tensors.pop()")
        elif node.op == "placeholder":
            parameters.append(f"{node.name}: {_type(node)}")
        elif node.op == "output":
            lines.append(f"return {_literal(node.args[0], 'List[Tensor]')}")
        elif hasattr(node.target, "overloadpacket"):
            lines.append(f"{node.name} = {_call(node)}")
        else:
            lines.append(f"{node.name} = {node.args[0]}[{node.args[1]}]")
    return (
        f"def piece({', '.join(parameters)}):" + "".join(f"\n    {line}" for line in lines) + "\n"
    )


def _call(node: Node) -> str:
    declared = _torch.argument_types(node)
    positional = [
        _literal(value, kind) for value, kind in zip(node.args, declared.values(), strict=False)
    ]
    named = [f"{name}={_literal(value, declared[name])}" for name, value in node.kwargs.items()]
    packet = node.target.overloadpacket  # type: ignore[union-attr]
    return f"torch.ops.{packet}({', '.join([*positional, *named])})"


def _literal(value: Any, kind: str) -> str:
    """Returns `value` as TorchScript source, for an argument declared as `kind`."""
    if kind.startswith("Optional[") and value is not None:
        kind = kind.removeprefix("Optional[").removesuffix("]")
    if isinstance(value, list | tuple):
        items = (_literal(item, kind.removeprefix("List[").removesuffix("]")) for item in value)
        return f"annotate({kind}, [{', '.join(items)}])"
    if isinstance(value, _ENUMS):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    text = value.name if isinstance(value, Node) else repr(value)
    return f"{kind}({text})" if kind in ("float", "bool") else text


def _type(node: Node) -> str:
    value = node.meta.get("val")
    return next((name for kinds, name in _SCALAR_TYPES if isinstance(value, kinds)), "Tensor")
