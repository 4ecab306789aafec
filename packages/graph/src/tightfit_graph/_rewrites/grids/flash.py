"""Tells whether a loop of attention's tiles computes just what flash attention does.

The forward's ops would not be proof, since a script may change their gradients. So the body must
hold only smooth arithmetic, which is then compared with the formulas on one tile of random numbers.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._rewrites.grids.axes import tensors_read
from tightfit_graph._rewrites.grids.body import Body
from tightfit_graph._rewrites.grids.grid import Grid, is_cast
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.row_ops import kind_of, shape, short_name

_SMOOTH = re.compile(
    r"bmm|mul|div|add|sub|neg|fma|exp|sum|amax|argmax|scatter|cat|slice(_backward|_scatter)?"
    r"|_(safe_)?softmax|_softmax_backward_data|expand|where|masked_fill"
)
_SIDE = 24
"""The queries and keys of the trial's tile."""
_WIDEST = 256


def as_flash(
    grid: Grid, body: Body, module: GraphModule, masking: list[tuple[Node, Node]]
) -> dict[str, Any] | None:
    """Returns the `flash` setting of `run_grid`, or None. `masking` is from `hidden.masking`."""
    product, scale = _scaled_product(masking[-1][1] if masking else grid.root)
    if product not in body.computed or not (roles := _roles(grid, body, product, masking)):
        return None
    values = {name: _nodes.value(node) for name, (node, _) in roles.items() if name != "sinks"}
    widths = {ops.traced(value.size(-1 - roles[name][1])) for name, value in values.items()}
    is_short = all(value.is_cuda and value.element_size() == 2 for value in values.values())
    if not (is_short and len(widths) == 1 and widths.pop() <= _WIDEST):
        return None
    with _torch.outside_tracing():
        run = _InFloat64(module, dict(_hiding_nothing(body, masking)))
        results = _match_results(body, run, roles, scale)
    nodes = [node for node, _ in body.entries]
    operands = {name: (nodes.index(node), turned) for name, (node, turned) in roles.items()}
    return {"scale": scale, "operands": operands, "results": results} if results else None


def flash_bytes(grid: Grid, step: int, width: int) -> Any:
    """Returns a bound on the workspace: the operands' copies, the results, and float32 sums."""
    queries, keys = _work.shape(_nodes.value(grid.root))[-2:]
    return step * (width + -width % 64) * (20 * (queries + 128) + 8 * keys)


def _scaled_product(scores: Node) -> tuple[Any, float]:
    """Returns the product of queries and keys, if the scores are that times a constant."""
    scale = 1.0
    while (name := short_name(scores)) != "bmm":
        if name in ("mul", "div") and isinstance(scores.args[1], int | float) and not scores.kwargs:
            scale *= scores.args[1] ** (1 if name == "mul" else -1)
        elif not (is_cast(scores) or kind_of(scores) == "reshape"):
            return None, scale
        scores = scores.all_input_nodes[0]
    return scores if 0 < scale < math.inf else None, scale


def _roles(
    grid: Grid, body: Body, product: Node, masking: list[tuple[Node, Node]]
) -> dict[str, tuple[Node, bool]] | None:
    """Returns the entry for each operand of the kernel, and whether it is transposed."""
    inside = body.computed
    products = {node for node in inside if short_name(node) == "bmm"}
    following = _nodes.reachable(products, lambda node: inside.intersection(node.users))
    allowed = {each for step, _ in masking for each in step.all_input_nodes}
    roles = {"query": (product.args[0], False), "key": (product.args[1], True)}
    for node in sorted(following):
        name, others = short_name(node), [x for x in tensors_read(node) if x not in following]
        if not (
            _SMOOTH.fullmatch(name) or is_cast(node) or kind_of(node) in ("reshape", "permute")
        ):
            return None
        if name == "bmm" and node is not product and len(others) == 2:
            roles |= {"incoming": (others[0], False), "value": (others[1], True)}
        elif name == "bmm" and node is not product and _torch.traced_side(node) != "backward":
            roles |= {"value": (node.args[1], False)}
        elif name == "cat" and len(others) == 1 and ops.is_one(shape(others[0])[-1]):
            roles |= {"sinks": (others[0], False)}
        elif name != "bmm" and not all(ops.is_constant(x) or x in allowed for x in others):
            return None
    entries = {node for node, _ in body.entries}
    is_whole = "value" in roles and all(node in entries for node, _ in roles.values())
    return roles if is_whole else None  # type: ignore[return-value]


def _hiding_nothing(body: Body, masking: list[tuple[Node, Node]]) -> Iterator[tuple[Node, bool]]:
    """Yields each of the mask's tiles in the body, with the value at which it hides no key."""
    for step, scores in masking:
        is_where = short_name(step) == "where"
        mask = step.args[0 if is_where or step.args[1] is scores else 1]
        tiles = (piece for (node, _), piece in body.pieces.items() if node is mask)
        yield from ((tile, is_where and step.args[1] is scores) for tile in tiles)


def _match_results(
    body: Body, run: Interpreter, roles: dict[str, tuple[Node, bool]], scale: float
) -> list[tuple[str, bool]] | None:
    """Returns which of the kernel's results each of the body's is, and whether it is transposed."""
    inputs = _random_inputs(body)
    results = run.run(*(inputs[entry] for entry in body.entries), *[_SIDE] * len(body.symbols))
    given = {node: value for (node, _), value in inputs.items()}
    operands = {name: given[x].mT if turned else given[x] for name, (x, turned) in roles.items()}
    wanted = _by_formulas(operands, scale)
    forms = {(name, False): value for name, value in wanted.items()}
    forms |= {(name, True): value.mT for name, value in wanted.items()}

    def is_equal(result: torch.Tensor, value: torch.Tensor) -> bool:
        is_alike = result.squeeze().shape == value.squeeze().shape
        return is_alike and torch.allclose(result.squeeze(), value.squeeze(), 1e-9, 1e-12)

    found = [next((k for k in forms if is_equal(result, forms[k])), None) for result in results]
    return None if None in found else found  # type: ignore[return-value]


def _random_inputs(body: Body) -> dict[Any, torch.Tensor]:
    """Returns a tile for each entry. An entry and its transpose get the same numbers."""
    generator, drawn, inputs = torch.Generator().manual_seed(0), dict[Node, torch.Tensor](), {}
    for (node, labels), tile in body.entries.items():
        sides = [side if isinstance(side, int) else _SIDE for side in shape(tile)]
        if not _nodes.value(node).is_floating_point():  # Only the mask reads positions and flags.
            inputs[node, labels] = torch.zeros(sides, dtype=_nodes.value(node).dtype, device="cpu")
            continue
        is_turned = kind_of(node) == "permute" and ops.order_of(node) == [0, 2, 1]
        source = node.all_input_nodes[0] if is_turned else node
        own = [sides[i] for i in (0, 2, 1)] if is_turned else sides
        if source not in drawn:
            drawn[source] = torch.rand(own, generator=generator, dtype=torch.float64, device="cpu")
        inputs[node, labels] = drawn[source].mT if is_turned else drawn[source]
    return inputs


def _by_formulas(given: dict[str, torch.Tensor], scale: float) -> dict[str, torch.Tensor]:
    scores = given["query"] @ given["key"].mT * scale
    sinks = [given["sinks"].reshape(-1, _SIDE, 1)] if "sinks" in given else []
    weights, of_sinks = torch.cat([scores, *sinks], 2).softmax(2).split([_SIDE, len(sinks)], 2)
    if "incoming" not in given:
        return {"output": weights @ given["value"]}
    of_weights = given["incoming"] @ given["value"].mT
    total = (weights * of_weights).sum(2, keepdim=True)
    of_scores = weights * (of_weights - total) * scale
    return {
        "query": of_scores @ given["key"],
        "key": of_scores.mT @ given["query"],
        "value": weights.mT @ given["incoming"],
        "sinks": -(of_sinks * total).sum(1, keepdim=True),
    }


class _InFloat64(Interpreter):
    """Runs a graph on the CPU, with float64 in the place of every floating-point type."""

    def __init__(self, module: GraphModule, fills: dict[Node, bool]) -> None:
        super().__init__(module)
        self._fills = fills

    def run_node(self, n: Node) -> Any:
        result = super().run_node(n)
        return torch.full_like(result, self._fills[n]) if n in self._fills else result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        def widened(argument: Any) -> Any:
            if isinstance(argument, torch.dtype) and argument.is_floating_point:
                return torch.float64
            return torch.device("cpu") if isinstance(argument, torch.device) else argument

        args, kwargs = _torch.tree_map(widened, (args, kwargs))
        if target is torch.ops.aten._softmax.default:
            args = (*args[:2], False)
        return target(*args, **kwargs)
