"""The ops that replace a tile region. To a planner or a compiler each is one plain call.

An op's first argument is the key of what it runs. Its node's metadata has the whole `Program`.
"""

import hashlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._runs import attention, grid, loop, masks

PROGRAM = "tightfit_program"
_RUNS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "loop": (loop.run_loop, loop.loop_results),
    "grid": (grid.run_grid, grid.grid_results),
    "attention": (attention.run_attention, attention.attention_results),
    "attention_backward": (attention.run_attention_backward, attention.attention_results),
    "mask_spans": (masks.run_spans, masks.spans_results),
}
"""For each op: the function that runs it, and the one that allocates its results."""
_KNOWN: dict[str, tuple[Callable[..., Any] | None, Mapping[str, Any]]] = {}
"""A body and its settings, by key. Keys are digests, so compiling again adds none."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Program:
    """What one of these ops runs. Costs cover all tiles, as integers or SymPy expressions."""

    name: str
    body: GraphModule | None
    settings: Mapping[str, Any]
    tiles: int
    """The number of tiles at the traced sizes."""
    flops: Any
    scalar_ops: Any
    traffic: Any
    launches: Any
    workspace: Any
    """For a loop, the bytes held beside its body's. For attention, a generous total estimate."""
    communicates: bool = False
    """True for a loop whose body has a collective. The loop then counts as a collective itself."""
    body_sizes: Mapping[str, Any] | None = None
    """If the body has symbols of its own, the largest value of each, in the graph's symbols."""

    @property
    def is_loop(self) -> bool:
        """True if the body is a graph of ops on one tile, which a compiler may compile."""
        return self.name in ("loop", "grid")

    @property
    def op(self) -> Any:
        return _COLLECTIVE_LOOP if self.communicates else _OPS[self.name]

    @property
    def run(self) -> Callable[..., Any]:
        return _RUNS[self.name][0]

    def register(self, salt: str = "", body: Callable[..., Any] | None = None) -> str:
        """Registers this program and returns its key. It runs `body`, or else ATen's kernels."""
        nodes = self.body.graph.nodes if self.body else ()
        lines = [(n.format_node(), _layout(n.meta.get("val")), n.meta.get("custom")) for n in nodes]
        text = repr([self.name, self.settings, salt, lines])
        key = hashlib.sha256(text.encode()).hexdigest()[:20]
        if body or key not in _KNOWN:
            _KNOWN[key] = body or (self.body and _torch.without_values(self.body)), self.settings
        return key


def program_of(node: Node) -> Program | None:
    program: Program | None = node.meta.get(PROGRAM)
    return program if program and node.target is program.op else None


def compile_loops(
    graph: GraphModule, compile_body: Callable[[GraphModule, Sequence[Any]], Any], salt: str
) -> None:
    """Makes each tile loop of `graph` run a compiled body. Equal bodies are compiled once.

    `compile_body` returns a callable that takes one list. `salt` identifies that compiler.
    """
    keys: dict[Any, str] = {}
    for node in graph.graph.nodes:
        if not ((program := program_of(node)) and program.is_loop and program.body):
            continue
        if node.args[0] not in keys:
            inputs = [each.meta["val"] for each in program.body.graph.find_nodes(op="placeholder")]
            with _torch.tracing_with(inputs):
                run = partial(_unboxed, compile_body(_torch.copy_of(program.body), inputs))
            if program.body_sizes and (guards := _torch.guards_of(inputs)):
                run = partial(_guarded, run, _torch.without_values(program.body), guards)
            keys[node.args[0]] = program.register(salt, run)
        node.update_arg(0, keys[node.args[0]])
    if keys:
        graph.recompile()


def _unboxed(boxed: Callable[[list[Any]], Any], *args: Any) -> Any:
    return boxed(list(args))


def _guarded(
    compiled: Callable[..., Any], plain: GraphModule, holds: Callable[..., bool], *args: Any
) -> Any:
    """Runs a compiled body, unless the compiler assumed something of its sizes that is not so."""
    sizes = [each for each in args if isinstance(each, int)]
    if holds(*sizes):
        return compiled(*args)
    warnings.warn(
        "A tile has sizes that its compiled code does not cover, so it runs with ATen's kernels "
        "and may exceed the budget. Give the longest batch first, or set max_sizes.",
        stacklevel=1,
    )
    return plain(*args)


def _layout(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    return value, _torch.traced_size(value)


def _run(name: str, key: str, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Any:
    body, settings = _KNOWN[key]
    with _torch.without_autocast():
        return _RUNS[name][0](body, tensors, sizes, **settings)


def _results(name: str, key: str, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> Any:
    return _RUNS[name][1](tensors, sizes, **_KNOWN[key][1])


_SCHEMA = "(str key, Tensor[] tensors, SymInt[] sizes) -> Tensor[]"
_OPS = {n: _torch.plain_op(n, _SCHEMA, partial(_run, n), partial(_results, n)) for n in _RUNS}
_COLLECTIVE_LOOP = _torch.plain_op(
    "collective_loop", _SCHEMA, partial(_run, "loop"), partial(_results, "loop"), capturable=False
)

_ADDS = "(Tensor(a!) total, Tensor left, Tensor right) -> ()"
ADD_PRODUCT = _torch.plain_op("add_product", _ADDS, loop.add_product, lambda *_: None, exact=False)
"""The op with which a loop's body adds to a 16-bit weight's gradient."""
