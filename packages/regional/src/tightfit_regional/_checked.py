"""The `checked` compiler: runs node by node and compares each result with what was traced.

A planner and a compiler both trust the traced sizes and strides. An op whose fake kernel
disagrees with its real one shows up far away, as a wrong value or a missed budget.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from tightfit_regional import _torch
from tightfit_regional._compiler import Boxed, Compiler, Role
from tightfit_regional._nodes import leaves

# Ops that run their subgraphs at the traced sizes. Others, such as flex attention, batch them.
_PLAIN_CALLERS = ("cond", "invoke_subgraph", "while_loop")


class Checked(Compiler):
    def compile(self, graph: GraphModule, inputs: Sequence[Any], role: Role) -> Boxed:
        return _torch.as_boxed(lambda inputs: _Check(graph, role).boxed(inputs))


class _Check(Interpreter):
    def __init__(self, graph: GraphModule, role: str) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._role = role
        self._symbols: dict[Any, int] = {}

    def boxed(self, inputs: list[Any]) -> Any:
        # One input's size may be an expression in a symbol that only a later input binds.
        placeholders = self.graph.find_nodes(op="placeholder")
        values = dict(zip(placeholders, inputs, strict=True))
        inputs.clear()
        for node in placeholders:
            self._bind(node.meta.get("val"), values[node])
        for node in placeholders:
            self._compare(node, values[node])
        return self.run(initial_env=values, enable_io_processing=False)

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        if isinstance(result, GraphModule):
            callers = {getattr(user.target, "__name__", "") for user in n.users}
            return self._checked_body(result) if callers <= set(_PLAIN_CALLERS) else result
        if n.op == "call_function" and "val" in n.meta:
            self._bind(n.meta["val"], result)
            self._compare(n, result)
        return result

    def _checked_body(self, body: GraphModule) -> Callable[..., Any]:
        # A body is traced once and then called at other sizes, so it binds its own symbols.
        return lambda *inputs: _Check(body, self._role).boxed(list(inputs))

    def _bind(self, traced: Any, real: Any) -> None:
        for fake, value in zip(leaves(traced), leaves(real), strict=False):
            pairs = [(fake, value)]
            if isinstance(fake, torch.Tensor) and isinstance(value, torch.Tensor):
                pairs = list(zip(fake.shape, value.shape, strict=False))
                if fake.layout == value.layout == torch.strided:
                    pairs += [(fake.stride(d), value.stride(d)) for d in _significant(fake, value)]
            for size, number in pairs:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    self._symbols.setdefault(size.node.expr, number)

    def _compare(self, node: Node, result: Any) -> None:
        if "val" not in node.meta:
            return
        traced, real = leaves(node.meta["val"]), leaves(result)
        if len(traced) != len(real):
            self._stop(node, f"has {len(real)} outputs, but was traced with {len(traced)}")
        for index, (fake, value) in enumerate(zip(traced, real, strict=True)):
            if difference := self._difference(fake, value):
                is_tuple = isinstance(result, list | tuple)
                self._stop(node, f"{f'output {index} ' if is_tuple else ''}{difference}")

    def _difference(self, fake: Any, real: Any) -> str | None:
        if not isinstance(fake, torch.Tensor) or real is None:  # None: a gradient not asked for
            return None
        if not isinstance(real, torch.Tensor):
            return f"is {real!r}, but was traced as a tensor"
        if real.dtype != fake.dtype:
            return f"has dtype {real.dtype}, but was traced with {fake.dtype}"
        if real.ndim != fake.ndim or not all(map(self._agrees, fake.shape, real.shape)):
            return f"has shape {tuple(real.shape)}, but was traced with {self._show(fake.shape)}"
        if fake.layout == real.layout == torch.strided and not all(
            self._agrees(fake.stride(dim), real.stride(dim)) for dim in _significant(fake, real)
        ):
            return f"has strides {real.stride()}, but was traced with {self._show(fake.stride())}"
        return None

    def _evaluate(self, size: Any) -> Any:
        return size.node.expr.xreplace(self._symbols) if isinstance(size, torch.SymInt) else size

    def _agrees(self, size: Any, number: int) -> bool:
        expected = self._evaluate(size)
        # A symbol stays unknown until it appears as a whole size, and then any number agrees.
        return bool(getattr(expected, "free_symbols", None)) or bool(expected == number)

    def _show(self, sizes: Sequence[Any]) -> str:
        written, evaluated = str(tuple(sizes)), str(tuple(map(self._evaluate, sizes)))
        return written if written == evaluated else f"{written} = {evaluated}"

    def _stop(self, node: Node, difference: str) -> None:
        is_input = node.op == "placeholder"
        what = f"Input {node.name}" if is_input else f"Node {node.name} ({node.target})"
        frames = (node.meta.get("stack_trace") or "").strip().splitlines()
        starts = [index for index, line in enumerate(frames) if line.lstrip().startswith("File ")]
        source = (
            "".join(f"\n  {line.strip()}" for line in frames[starts[-1] :][:2]) if starts else ""
        )
        remedy = (
            "Call the graph with inputs like those it was traced with."
            if is_input
            else "Make the op's fake kernel describe what its real kernel returns."
        )
        raise RuntimeError(f"{what} of the {self._role} graph {difference}.{source}\n{remedy}")


def _significant(fake: torch.Tensor, real: torch.Tensor) -> list[int]:
    """Returns the dimensions whose stride matters: those longer than 1, in a non-empty tensor."""
    if real.numel() == 0 or real.ndim != fake.ndim:
        return []
    return [dim for dim, size in enumerate(real.shape) if size > 1]
