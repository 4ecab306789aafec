"""Describes a joint graph as a `Problem`."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._extract.card import card_of
from tightfit_graph._extract.rules import Rules
from tightfit_graph._extract.workspace import estimate
from tightfit_graph._fx import draws as _draws
from tightfit_graph._fx import gathers as _gathers
from tightfit_graph._fx import host_draws as _host
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx import work as _work
from tightfit_graph._fx.kernels import label, launch_of
from tightfit_graph._fx.programs import program_of
from tightfit_graph._fx.rereading import volatile_roots
from tightfit_graph._fx.scans import scan_usage
from tightfit_graph._fx.simplify import simplify
from tightfit_graph._fx.values import Values
from tightfit_graph._problem import Card, Op, Problem, Storage, Symbol
from tightfit_graph._sizes import Size

Fusion = Mapping[str, Literal["inline", "loop"]]

_HELD_BY_CALLER = "tightfit_held_by_caller"
_PER_FLOAT = 16
"""Bytes for each Python float: Dynamo may wrap it in a float64 tensor, and hold one copy."""


def extract(
    joint: GraphModule,
    *,
    num_fwd_outputs: int,
    static_inputs: Collection[int] = (),
    fusion: Callable[[GraphModule], Fusion] | None = None,
    run_once: Collection[str] = (),
    card: Card | None = None,
) -> Problem:
    """Describes AOTAutograd's joint graph, after removing its dead and repeated nodes in place.

    `fusion` returns the nodes that a compiler would fuse. `static_inputs` is AOTAutograd's
    `static_lifetime_input_indices`. It has no effect, since static inputs can be mutated too.
    `run_once` names ops, such as `mylib.log`, that must not run again even inside a checkpoint.
    With `card`, a graph that was traced on the CPU is described as if it ran on that GPU.
    """
    simplify(joint.graph)
    _work.note_sparse_sizes(joint.graph)
    values = Values(joint.graph)
    rules = Rules(joint.graph, values, num_fwd_outputs, run_once)
    volatile = volatile_roots(joint, values, num_fwd_outputs)
    # An engine that shards a parameter would gather it again too.
    volatile -= set(values.held_by([n for steps in rules.gathers.values() for n in steps]))
    volatile = (volatile - rules.written_inputs["backward"]) | rules.written_inputs["forward"]
    fused = fusion(joint) if fusion else {}
    device = torch.device("cuda") if card else device_of(values)
    if not card and device.type == "cuda" and torch.cuda.is_available():
        card = card_of(device, multiplies=any(map(_work.is_product, values.calls)))
    _gathers.note(joint.graph, rules.gathers)
    epilogue = _epilogue(joint, values, num_fwd_outputs)
    on_host = max((_host.state_bytes(node.target) for node in rules.random), default=0)
    return Problem(
        storages=tuple(
            _storage(values, rules, i, i in volatile, fused) for i in range(len(rules.root))
        ),
        ops=tuple(_op(node, rules, fused, card) for node in (*rules.forward, *rules.backward)),
        boundary=len(rules.forward),
        outputs=rules.outputs,
        gradients=rules.gradients,
        device=device.type,
        epilogue=_size(_work.largest(epilogue, _gathers.room_for_one(rules.gathers))),
        constants=_constants(joint),
        rng_state=_draws.state_bytes(device) + on_host if device.type == "cpu" else 0,
        symbols=_symbols(values),
        card=card,
    )


def _storage(values: Values, rules: Rules, index: int, volatile: bool, fused: Fusion) -> Storage:
    root = values.roots[rules.root[index]]
    name = root.node.name + "".join(f"[{i}]" for i in root.path)
    inherited = 0 if root.node.name in fused else _work.inherited_bytes(root.node)
    if launch_of(root.node):  # Its result keeps the gaps of the slice that the kernel writes to.
        inherited = _work.rounded(_work.span_bytes(root.value), root.value.device)
    size = _work.storage_bytes(root.value)
    size = _size(size if inherited == 0 else _work.largest(size, inherited))
    if root.node.op != "placeholder":
        return Storage(name, size, volatile=volatile)
    if rules.root[index] != index:  # The new contents of an input, which take no new memory.
        return Storage(name, 0)
    role: Any = "tangent" if _nodes.is_backward_input(root.node) else "input"
    return Storage(name, size, role, volatile and role == "input")


def _op(node: Node, rules: Rules, fused: Fusion, card: Card | None) -> Op:
    floats = [tensor for tensor in _work.operands(node) if tensor.is_floating_point()]
    program = program_of(node)
    return Op(
        name=node.name,
        target=label(node),
        reads=rules.reads[node],
        makes=rules.makes[node],
        side=rules.side[node],
        overwrites=rules.overwrites.get(node, ()),
        flops=_size(_work.flops(node)),
        scalar_ops=_size(_work.scalar_ops(node)),
        traffic=_size(_work.traffic(node)),
        workspace=0 if node.name in fused else _size(estimate(node, card)),
        half=bool(floats) and floats[0].element_size() <= 2,
        fusion=fused.get(node.name),
        once=rules.once.get(node),
        random=node in rules.random,
        tag=rules.tag(node),
        module=_nodes.module_path(node),
        source=_nodes.source_line(node),
        gathers=_work.dense_bytes(_nodes.value(node)) if node in rules.gathers else 0,
        collective=_nodes.is_collective(node),
        chunk=program.tiles - 1 if program and program.tiles > 1 else None,
        launches=_size(whole.launches) if (whole := program or scan_usage(node)) else 1,
        feeds_checkpoint=rules.feeds_checkpoint(node),
    )


def _size(size: Any) -> Size:
    return int(size) if isinstance(size, int) or size.is_number else _torch.python_source(size)


def device_of(values: Values) -> torch.device:
    """Returns the graph's device: the first accelerator that it uses, or else the CPU."""
    found = {tensor.device for tensor in _work.tensors([root.value for root in values.roots])}
    accelerators = (device for device in found if device.type not in ("cpu", "meta"))
    return min(accelerators, key=str, default=torch.device("cpu"))


def note_held_by_caller(joint: GraphModule, size: int) -> None:
    """Makes every plan of `joint` count `size` bytes that the caller holds throughout the step."""
    joint.graph.output_node().meta[_HELD_BY_CALLER] = size


def _constants(joint: GraphModule) -> int:
    """Returns the bytes of constants, of Dynamo's wrapped floats, and that the caller holds."""
    attributes = {
        node.target: _nodes.attribute(node) for node in joint.graph.find_nodes(op="get_attr")
    }
    floats = sum(isinstance(arg, float) for node in joint.graph.nodes for arg in node.args)
    inputs = _work.tensors([_nodes.value(n) for n in joint.graph.find_nodes(op="placeholder")])
    floats += sum(each.dtype == torch.float64 and not each.dim() for each in inputs)
    held: int = joint.graph.output_node().meta.get(_HELD_BY_CALLER, 0)
    return int(sum(map(_work.storage_bytes, attributes.values()))) + _PER_FLOAT * floats + held


def _epilogue(joint: GraphModule, values: Values, num_fwd_outputs: int) -> Any:
    """Returns the bytes of the copies that autograd makes of gradients after the backward.

    It uses a gradient as `.grad` only if nothing else holds it and its strides are the input's.
    """
    results = _nodes.results(joint.graph)
    holders = Counter(values.held_by([results, joint.graph.find_nodes(op="placeholder")]))
    lasting, passing = 0, [0]
    for position, owner in _torch.gradient_owners(joint.graph).items():
        if position < num_fwd_outputs or not (held := values.held_by(results[position])):
            continue
        gradient, size = _nodes.value(results[position]), _work.storage_bytes(_nodes.value(owner))
        if gradient.layout != torch.strided:
            lasting += _work.storage_bytes(gradient)
        elif holders[held[0]] > 1 or size != _work.storage_bytes(values.roots[held[0]].value):
            lasting += size
        elif not _work.same_strides(gradient, _nodes.value(owner)):
            passing.append(size)  # The original is freed before the next one is copied.
    return lasting + _work.largest(*passing)


def _symbols(values: Values) -> tuple[Symbol, ...]:
    results = [_nodes.value(node) for node in values.holds]
    results = [*_work.tensors(results), *(r for r in results if isinstance(r, _nodes.SCALARS))]
    env = _torch.shape_env(results)
    found = sorted(_torch.symbols_in(results), key=str)
    return tuple(Symbol(s.name, _torch.hint(env, s), _torch.upper_bound(env, s)) for s in found)
