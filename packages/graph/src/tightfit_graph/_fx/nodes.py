"""Questions about an FX node: what kind of call it is, and where it came from."""

import operator
import re
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any, Literal

import torch
from torch.fx import Graph, GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._fx.purity import is_pure

SCALARS = (torch.SymInt, torch.SymFloat, torch.SymBool)
SEGMENT = "tightfit_segment"
"""The key in `Node.meta` for which segment of a backward a node is in."""
HANDOVERS = "tightfit_handovers"
"""The key in an output's `meta` for what each segment of a backward gives to autograd."""
RECOMPUTED = "tightfit_recomputed"
"""The key in `Node.meta` that marks each run of an op after its first."""
DOUBT = "tightfit_doubt"
"""The key in `Node.meta` for why a second run of a call might not be like the first, or None."""
_CHECKPOINTED = "tightfit_checkpointed"

_COLLECTIVES = "_c10d_functional", "c10d", "_dtensor.", "tightfit.collective_loop"
_UNDECLARED_VIEWS = frozenset({"aten._unsafe_view", "aten.unsafe_split", "aten.lift_fresh"})
_SIZE_QUERIES = frozenset(
    {"aten.sym_size", "aten.sym_stride", "aten.sym_numel", "aten.sym_storage_offset"}
)
_PURE_HIGHER_ORDER = frozenset(
    {
        "associative_scan",
        "cond",
        "flex_attention",
        "flex_attention_backward",
        "invoke_subgraph",
        "map_impl",
        "out_dtype",
        "scan",
        "while_loop",
    }
)
_KEPT: set[Any] = set()
"""The custom ops that `keep_unread_calls` marked as effectful. Checkpoints still repeat them."""
_FRAME = re.compile(r'File "(.+?)", line (\d+)')


def name(target: Any) -> str:
    """Returns an op's name without its overload, such as `aten.mm`, or a function's bare name."""
    if _torch.is_op(target):
        return _packet_name(target)
    return str(getattr(target, "__name__", target))


@cache
def _packet_name(op: Any) -> str:
    return str(op.overloadpacket)


def value(node: Node) -> Any:
    return node.meta.get("val")


def is_tensor(argument: Any) -> bool:
    """True if the argument is a node whose value is a tensor."""
    return isinstance(argument, Node) and isinstance(value(argument), torch.Tensor)


def is_tangent(placeholder: Node) -> bool:
    return "tangents" in placeholder.name


def is_backward_input(node: Node) -> bool:
    names = ("tangents", "bwd_seed", "bwd_base_offset")
    return node.op == "placeholder" and any(name in node.name for name in names)


def is_view(node: Node) -> bool:
    """True if the node is a view of its first argument, and so can be rebuilt at each reader."""
    if not _torch.is_op(node.target) or _torch.binds_symbols(node) or _torch.written(node):
        return False
    if not node.all_input_nodes:  # `conj` of a Python number makes a tensor.
        return False
    return _torch.returns_alias(node.target) or name(node.target) in _UNDECLARED_VIEWS


def base_of(node: Any) -> Node:
    """Returns the node that `node` is a view of, through any number of views, or else `node`."""
    return base_of(node.all_input_nodes[0]) if is_view(node) else node


def is_size_query(node: Node) -> bool:
    return name(node.target) in _SIZE_QUERIES


def is_scalar_arithmetic(node: Node) -> bool:
    return (
        node.op == "call_function"
        and isinstance(value(node), SCALARS)
        and not _torch.binds_symbols(node)
        and all(isinstance(value(arg), (*SCALARS, int, float)) for arg in node.all_input_nodes)
    )


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def is_random(node: Node) -> bool:
    if not _torch.is_op(node.target) or torch.Tag.nondeterministic_seeded not in _torch.tags(node):
        return False
    if name(node.target).endswith("_backward"):  # Such an op takes the forward's seed.
        return False
    return bool(_torch.arguments(node).get("dropout_p", 1) != 0)


def is_collective(node: Node) -> bool:
    return name(node.target).startswith(_COLLECTIVES)


def is_wait(node: Node) -> bool:
    return is_collective(node) and "wait" in name(node.target)


def is_launch(node: Node) -> bool:
    return is_collective(node) and not is_wait(node)


def wait_of(launch: Node) -> Node | None:
    """Returns the wait that directly follows a collective. The two are planned as one op."""
    wait = launch.next
    if not is_wait(wait) or not is_launch(launch) or _torch.written(launch):
        return None
    return wait if wait.args == (launch,) and len(launch.users) == 1 else None


def is_joined_wait(node: Node) -> bool:
    """True for a wait that is planned with its collective, or that repeats such a wait."""
    if not is_wait(node) or not isinstance(source := node.args[0], Node):
        return False
    return wait_of(source) is node or is_joined_wait(source)


def group_name(launch: Node) -> str | None:
    group = _torch.arguments(launch).get("group_name")
    return group if isinstance(group, str) else None


def is_effect(node: Node) -> bool:
    """True if the node has a side effect, and so must run even if nothing reads its result."""
    if _torch.written(node) or name(node.target) == "with_effects":
        return True
    if any(is_effect(inner) for inner in inner_nodes(node)):
        return True
    may_be_impure = node.op == "call_function" and node.target not in _KEPT
    return may_be_impure and node.is_impure(impure_random=False)


def must_run(node: Node) -> bool:
    """True if the node is never dead code: a draw moves the generator, ranks await a collective."""
    return is_effect(node) or is_random(node) or is_collective(node) or bool(doubt(node))


def doubt(node: Node) -> str | None:
    """Returns why a custom op or kernel may have hidden state or effects, or else None."""
    if DOUBT not in node.meta and _torch.is_op(node.target) and is_opaque(node):
        unshown = "it is a custom op that has not been shown to repeat its result"
        node.meta[DOUBT] = None if is_pure(node.target) else unshown
    why: str | None = node.meta.get(DOUBT)
    return why


def keep_unread_calls(graph: GraphModule) -> None:
    """Stops torch from dropping a custom op's call in Dynamo's graph because nothing reads it.

    The call may be there for its side effect. torch applies the mark to the op, process-wide.
    """
    for module in (each for each in graph.modules() if isinstance(each, GraphModule)):
        read = with_ancestors([module.graph.output_node()])
        unread = (node for node in module.graph.nodes if node not in read)
        for op in (op for node in unread for op in _torch.overloads(node.target) or ()):
            is_dropped = _is_foreign(op) and not _torch.has_declared_effect(op)
            if is_dropped and not is_pure(op):
                _KEPT.add(torch.fx.node.has_side_effect(op))


def note_checkpointed(nodes: Iterable[Node]) -> None:
    """Records that the user checkpointed these nodes, though the trace has left that out.

    Eager would run them twice, so a plan may too, even if they are custom ops of unknown effect.
    """
    for node in nodes:
        node.meta[_CHECKPOINTED] = True


def is_checkpointed(node: Node) -> bool:
    """True if the node is in a checkpoint, so that eager runs it a second time."""
    is_asked = _CHECKPOINTED in node.meta or _torch.checkpoint_tag(node).endswith("RECOMPUTE")
    return is_asked and _torch.traced_side(node) == "forward"


def is_opaque(node: Node) -> bool:
    """True for code that we cannot see into, which may draw random numbers without declaring it."""
    if _torch.is_op(node.target):
        return _is_foreign(node.target)
    if name(node.target) in _PURE_HIGHER_ORDER:
        return any(is_random(inner) or is_opaque(inner) for inner in inner_nodes(node))
    return not is_getitem(node) and not isinstance(value(node), SCALARS)


def _is_foreign(op: Any) -> bool:
    return not name(op).startswith(("aten.", "prims.", "tightfit."))


def reachable(nodes: Iterable[Node], near: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Returns the nodes and all that can be reached from them. `near` gives each one's next."""
    found = set(pending := list(nodes))
    for node in pending:
        new = set(near(node)) - found
        found |= new
        pending += new
    return found


def with_ancestors(nodes: Iterable[Node]) -> set[Node]:
    return reachable(nodes, lambda node: node.all_input_nodes)


def with_descendants(nodes: Iterable[Node]) -> set[Node]:
    return reachable(nodes, lambda node: node.users)


def move_to_front(graph: Graph, inputs: list[Node]) -> None:
    for node in reversed(inputs):
        if (first := next(iter(graph.nodes))) is not node:
            first.prepend(node)


def calls(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def results(graph: Graph) -> list[Any]:
    return _torch.tree_leaves(graph.output_node().args)


def subgraphs(node: Node) -> list[GraphModule]:
    if _torch.is_op(node.target):
        return []
    found = (attribute(arg) for arg in node.all_input_nodes if arg.op == "get_attr")
    return [module for module in found if isinstance(module, GraphModule)]


def inner_nodes(node: Node) -> list[Node]:
    return [inner for module in subgraphs(node) for inner in calls(module.graph)]


def attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def module_path(node: Node) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    return _dotted(tuple(path for path, _ in reversed(stack.values())))


@lru_cache(maxsize=1024)
def _dotted(paths: tuple[str, ...]) -> str:
    path = next((path for path in paths if not path.startswith("G['__import_")), paths[0])
    path = re.sub(r"^[LG]\['(\w+)'\]", r"\1", path)
    return (
        re.sub(r"(?:\._modules|\.__dict__\['_modules'\])\['(\w+)'\]", r".\1", path)
        .removeprefix("self.")
        .removeprefix("call.__self__.")
    )


def source_line(node: Node) -> str:
    """Returns the node's innermost stack frame outside torch, such as `file.py:12`."""
    return _innermost(node.meta.get("stack_trace") or "")


@lru_cache(maxsize=1024)
def _innermost(trace: str) -> str:
    frames = _FRAME.findall(trace)
    outside = [frame for frame in frames if not re.search(r"[\\/]torch[\\/]", frame[0])]
    if not frames:
        return ""
    file, line = (outside or frames)[-1]
    base = re.split(r"[\\/]", file)[-1]
    return f"{base}:{line}"


def traced_sides(graph: Graph) -> dict[Node, Literal["forward", "backward"]]:
    """Returns each call's side. An untagged call, such as a custom function's, follows the last."""
    sides: dict[Node, Literal["forward", "backward"]] = {}
    side: Literal["forward", "backward"] = "forward"
    for node in calls(graph):
        tagged = _torch.traced_side(node)
        if tagged and not _torch.written(node):
            side = tagged
        elif not tagged and any(map(is_backward_input, node.all_input_nodes)):
            side = "backward"
        sides[node] = tagged or side
    return sides
