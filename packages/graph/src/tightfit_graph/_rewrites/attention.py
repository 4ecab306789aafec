"""Replaces fused attention by our own op, which holds no whole mask and no repeated keys."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

from torch.fx import Graph, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.programs import PROGRAM, Program, program_of
from tightfit_graph._rewrites.masks import MASK_COPIES, Mask, MaskSpans, mask_bytes, read_mask
from tightfit_graph._rewrites.regions import row_ops as ops
from tightfit_graph._rewrites.regions.row_ops import shape
from tightfit_graph._rewrites.writer import Writer, aten, changing, place_of, same_shape
from tightfit_graph._runs.attention_kernels import ALIGNMENT, FREE_SEQUENCES, SEQUENCE_ROWS

_KERNELS = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)
_LONG = 512
"""The fewest queries at which the memory of a mask or a head is worth extra kernel calls."""
_LEAST_QUERIES = 2 * ALIGNMENT
_HEAD_GROUPS = 4
"""Groups of heads. More would save little beside the whole operands, and leave a GPU idle."""
_WIDEST_FLASH = 256
_VECTOR = 16
"""The bytes that CUDA's kernels load at once."""
_LAUNCHES = 12
"""The launches for the slices, copies and sums around each call of the kernel."""


def unmask(graph: Graph, may_wait: bool, every: bool = False) -> list[str]:
    """Rewrites each long attention whose mask is as large as its queries, or `every` long one.

    With `may_wait`, the host reads each mask once per step. Returns a reason for each one skipped.
    """
    rewriter, reasons = _Rewriter(Writer(graph), may_wait, changing(graph)), []
    for node in [node for node in graph.nodes if ops.short_name(node) in _KERNELS]:
        given = _torch.arguments(node)
        query, mask = given["query"], given.get("attn_mask") or given.get("attn_bias")
        queries, keys, width = _sizes(query)[2], _sizes(given["key"])[2], _sizes(query)[3]
        is_large = mask is not None and keys >= _sizes(query)[1] * width
        why = queries >= _LONG and (every or is_large) and rewriter.replace(node, mask)
        if why and mask is not None:  # Without a mask, a fused kernel holds nothing large.
            reasons.append(f"The attention at {place_of(node)} stays whole: {why}.")
    return reasons


def split_heads(graph: Graph) -> bool:
    """Makes each rewritten attention take a few heads at a time. Returns True if there is any."""
    found = [n for n in graph.nodes if (p := program_of(n)) and p.name.startswith("attention")]
    for node in found:
        program: Any = program_of(node)
        count, shared = (_sizes(each)[1] for each in node.args[1][:2])
        fitting = (n for n in range(1, count + 1) if count % n == 0 and n * _HEAD_GROUPS <= count)
        group = count // shared
        heads = max((n for n in fitting if n % group == 0 or group % n == 0), default=1)
        groups = count // heads
        program = replace(
            program,
            settings={**program.settings, "heads": heads},
            tiles=groups,
            launches=program.launches * groups,
            workspace=_workspace(node.args[1], heads, program.settings),
        )
        node.meta[PROGRAM] = program
        node.update_arg(0, program.register())
    return bool(found)


@dataclass
class _Rewriter:
    write: Writer
    may_wait: bool
    changing: Collection[Node]
    _spans: MaskSpans = field(default_factory=MaskSpans)

    def replace(self, forward: Node, bias: Node | None) -> str | None:
        """Replaces one attention and its backward, or returns the reason why it cannot."""
        given, results = _torch.arguments(forward), _parts(forward)
        backward = next(iter(_readers(results.get(1))), None)
        mask = read_mask(bias) if bias else None
        if why := self._obstacle(forward, backward, mask):
            return why
        gradients = _parts(backward) if backward else {}
        shared = [_repeated_from(given[name]) for name in ("key", "value")]
        sums = {i: _sum_of_repeats(gradients[i], shared[0]) for i in (1, 2) if i in gradients}
        if None in (*shared, *sums.values()) or _sizes(shared[0])[1] != _sizes(shared[1])[1]:
            shared, sums = [given["key"], given["value"]], {}
        operands: list[Any] = [given["query"], *shared]
        write = self.write
        write.like(forward, before=forward)
        settings, rest = self._masking(forward, mask)
        order = _torch.outermost_first(_nodes.value(forward)[0])
        program = _program("attention", forward, mask, operands, settings, [order])
        output, row_sums = write.program(program, [*operands, *rest], [])
        if 0 in results:
            results[0].replace_all_uses_with(output)
        if backward:
            write.like(backward, before=backward)
            orders = [
                [0, 1, 2, 3] if i in sums else _torch.outermost_first(value)
                for i, value in enumerate(_nodes.value(backward)[:3])
            ]
            program = _program("attention_backward", backward, mask, operands, settings, orders)
            incoming = backward.all_input_nodes[0]
            made = write.program(program, [*operands, incoming, output, row_sums, *rest], [])
            for index, old in gradients.items():
                total = sums.get(index) or old
                new = made[index]
                is_kept = len(shape(total)) > len(shape(new))
                total.replace_all_uses_with(
                    write(aten.unsqueeze.default, new, 2) if is_kept else new
                )
        return None

    def _obstacle(self, forward: Node, backward: Node | None, mask: Mask | None) -> str | None:
        given, results = _torch.arguments(forward), _parts(forward)
        query, key = shape(given["query"]), shape(given["key"])
        others = {user for i, part in results.items() if i for user in _readers(part)}
        if given["dropout_p"] != 0:
            return "its dropout draws for all queries at once"
        if others - {backward} or (backward and "backward" not in ops.short_name(backward)):
            return "its row sums are read"
        if backward and 3 in _parts(backward):
            return "its mask needs a gradient"
        if given["is_causal"] and (mask or not _torch.surely(query[2] == key[2])):
            return "it is causal, and masked or not square too"
        if not (isinstance(query[1], int) and isinstance(key[1], int)):
            return "its number of heads is symbolic"
        if isinstance(given["scale"], Node):
            return "its scale is known only when the step runs"
        if mask and any(each in self.changing for each in (*mask.tables, *mask.parts)):
            return "its mask is made from a tensor that is written in place"
        return None

    def _masking(self, forward: Node, mask: Mask | None) -> tuple[dict[str, Any], list[Node]]:
        """Returns the op's settings, and its operands after the queries, keys and values."""
        given = _torch.arguments(forward)
        query, (_, heads, _, width) = given["query"], _sizes(given["query"])
        tile = max(heads * width // MASK_COPIES // ALIGNMENT * ALIGNMENT, _LEAST_QUERIES)
        has_spans = mask is not None and (self.may_wait or _nodes.value(query).is_cpu)
        settings = {"tile": tile, "tables": len(mask.tables) if mask else 0}
        settings["has_blocks"] = has_blocks = has_spans and _suits_flash(forward)
        rest = [*mask.tables, *mask.parts] if mask else []
        if mask and has_spans:
            sizes = [*shape(query)[::2], shape(given["key"])[2]]
            rest = [*self._spans.of(self.write, mask, sizes, tile, has_blocks), *rest]
        how = {"has_spans": has_spans, "is_causal": given["is_causal"], "scale": given["scale"]}
        return settings | how | {"heads": heads, "is_masked": mask is not None}, rest


def _suits_flash(forward: Node) -> bool:
    """True if CUDA's flash attention would accept this call, on a GPU that has that kernel."""
    query, value = (_torch.arguments(forward)[name] for name in ("query", "value"))
    is_short = _nodes.value(query).element_size() == 2
    is_narrow = _sizes(query)[3] == _sizes(value)[3] <= _WIDEST_FLASH
    return is_short and is_narrow and not ops.short_name(forward).endswith("cpu")


def _program(
    name: str, old: Node, mask: Mask | None, operands: list[Node], settings: Any, orders: Any
) -> Program:
    settings = settings | {"orders": orders}
    return Program(
        name=name,
        body=mask.function if mask else None,
        settings=settings,
        tiles=1,
        flops=_work.flops(old),
        scalar_ops=0,
        traffic=2 * len(orders) * sum(_work.dense_bytes(_nodes.value(x)) for x in operands),
        launches=_LAUNCHES,
        workspace=_workspace(operands, settings["heads"], settings),
    )


def _workspace(operands: Any, heads: int, settings: Any) -> Any:
    """Returns the bytes of float32 copies of some heads' operands and results, and of the mask."""
    query, key, value = operands[:3]
    (batch, _, queries, _), keys = _work.shape(_nodes.value(query)), _work.shape(_nodes.value(key))
    width = _work.largest(keys[3], _work.shape(_nodes.value(value))[3])
    size = max(_nodes.value(query).element_size(), 4)
    each = batch * heads * (queries + 2 * keys[2]) * width * size
    mask = mask_bytes(batch, settings["tile"], keys[2]) if settings["is_masked"] else 0
    if len(settings["orders"]) < 3:
        return each + mask
    spare = SEQUENCE_ROWS * FREE_SEQUENCES * heads * 2 * width * size * settings["has_blocks"]
    return 3 * each + _work.largest(mask, spare)


def _sizes(node: Any) -> list[int]:
    return list(map(ops.traced, shape(node)))


def _parts(node: Node) -> dict[Any, Node]:
    return {user.args[1]: user for user in node.users if _nodes.is_getitem(user)}


def _readers(node: Node | None) -> set[Node]:
    found: set[Node] = set()
    for user in node.users if node else ():
        found |= _readers(user) if _nodes.is_view(user) else {user}
    return found


def _repeated_from(node: Node) -> Node | None:
    """Returns the keys or values whose heads `node` repeats, as in grouped-query attention."""
    sides, source = shape(node), node
    while ops.kind_of(source) == "reshape":
        source = source.all_input_nodes[0]
    if ops.short_name(source) != "expand" or len(repeats := shape(source)) != 5:
        return None
    base = source.all_input_nodes[0]
    while ops.kind_of(base) in ("reshape", "slice") and same_shape(
        shape(base.all_input_nodes[0]), shape(base)
    ):
        base = base.all_input_nodes[0]
    is_merged = same_shape([repeats[0], repeats[1] * repeats[2], *repeats[3:]], sides)
    if not is_merged or ops.short_name(base) != "unsqueeze" or base.args[1] not in (2, -3):
        return None
    shared = base.all_input_nodes[0]
    is_alike = same_shape(shape(shared), repeats[:2] + repeats[3:])
    return shared if is_alike and _has_whole_rows(_nodes.value(shared)) else None


def _has_whole_rows(tensor: Any) -> bool:
    """True if a kernel can read `tensor` in its own layout, without the copy that repeats heads."""
    starts = (*tensor.stride()[:3], tensor.storage_offset()) if tensor.is_cuda else ()
    are_aligned = (each * tensor.element_size() % _VECTOR == 0 for each in starts)
    return all(map(_torch.surely, [tensor.stride(3) == 1, *are_aligned]))


def _sum_of_repeats(gradient: Node, shared: Node | None) -> Node | None:
    """Returns the node that sums each shared head's gradients, if nothing else reads them."""
    node = gradient
    while len(node.users) == 1 and ops.kind_of(user := next(iter(node.users))) == "reshape":
        node = user
    if shared is None or len(node.users) != 1 or len(sides := shape(node)) != 5:
        return None
    (total,) = node.users
    is_grouped = same_shape([*sides[:2], *sides[3:]], [*shape(shared)[:2], *shape(gradient)[2:]])
    is_sum = ops.short_name(total) == "sum" and ops.dims(total) == {-3}
    is_alike = is_sum and _nodes.value(total).dtype == _nodes.value(gradient).dtype
    return total if is_grouped and is_alike else None
