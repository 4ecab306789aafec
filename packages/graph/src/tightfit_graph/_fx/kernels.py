"""Turns each launch of a user's Triton kernel into a call of one plain op, `tightfit.kernel`.

torch traces a launch as a call that copies every tensor which the kernel writes, and returns the
copies in a dictionary. It names the kernel by a number that differs between layers and between
processes. Our op does not copy uninitialized tensors, and names the launch by a digest. So it is
counted, recomputed, cached and compiled like any library call, and Triton itself launches it.
"""

import ast
import copy
import hashlib
import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._runs.kernel import kernel_results, run_kernel

_EMPTY = re.compile(r"(aten|prims)\.(new_)?empty(_like|_strided|_permuted)?")
_DOUBTS = {
    r"atomic_\w+\(": "its atomics may fall in another order",
    r"pointer_type|pi32_t|volatile": "it reaches memory that is not among its arguments",
    r"(?<!static_)print\(|is_pure(?!=True)|globaltimer|smid": "it has an effect or reads a state",
}
"""Patterns in a kernel's source that show it may not repeat its result, each with the reason."""
_KNOWN: dict[str, "Launch"] = {}


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Any
    settings: Mapping[str, Any]
    """The keyword arguments of `run_kernel`."""
    doubt: str | None
    """Why a second run might differ from the first."""
    multiplies: bool

    @property
    def function(self) -> Any:
        """The kernel without its autotuner."""
        return _untuned(self.kernel)

    @property
    def is_tuned(self) -> bool:
        return len(_configs(self.kernel)) > 1

    @property
    def untuned_settings(self) -> Mapping[str, Any]:
        """The settings that make `function` run as the autotuner's first configuration does."""
        constants = dict(self.settings["constants"])
        for first in _configs(self.kernel)[:1]:
            constants |= {**first.kwargs, "num_warps": first.num_warps}
        return {**self.settings, "constants": constants}


def launch_of(node: Node) -> Launch | None:
    return _KNOWN[str(node.args[0])] if node.target is KERNEL else None


def label(node: Node) -> str:
    """Returns the name of the node's op as reports and specs spell it."""
    launch = launch_of(node)
    return f"triton.{launch.function.fn.__name__}" if launch else _nodes.name(node.target)


def adopt_kernels(graph: Graph) -> None:
    """Replaces each traced Triton launch with `tightfit.kernel`, in `graph` and its subgraphs."""
    sizes: dict[Any, Node] = {}
    has_changed = False
    for node in list(graph.nodes):
        if isinstance(size := _nodes.value(node), torch.SymInt) and not _nodes.is_tangent(node):
            sizes.setdefault(_torch.expression(size), node)
        elif node.target is _torch.triton_launch:
            with graph.inserting_before(node):
                _adopt(node, sizes)
            has_changed = True
        elif node.op == "call_function":
            for module in _nodes.subgraphs(node):
                adopt_kernels(module.graph)
    if has_changed and graph.owning_module:
        graph.owning_module.recompile()


def _adopt(node: Node, sizes: Mapping[Any, Node]) -> None:
    kernel, constants, given, grids, blocks = _torch.triton_call(node)
    traced, given = _nodes.value(node), given | _separated(node, given)
    # A tensor that is given under two names is one tensor in the kernel too.
    written = {given[name]: value for name, value in traced.items()}
    fresh = {each: _layout(each, sizes) for each in written}
    leaves = _torch.tree_leaves([given, grids, blocks])
    tensors = [x for x in dict.fromkeys(leaves) if _nodes.is_tensor(x) and not fresh.get(x)]
    numbers = [each for each in leaves if not _nodes.is_tensor(each)]
    numbers += [side for layout in fresh.values() for sides in layout for side in sides]
    numbers = list({repr(each): each for each in numbers}.values())  # 1 is not 1.0, nor True.
    places = {repr(each): i for i, each in enumerate([*tensors, *numbers, *written])}

    def placed(nest: Any, start: int = 0) -> Any:
        return map_aggregate(nest, lambda leaf: places[repr(leaf)] - start)

    results = [
        (None, value.dtype, value.device, *placed(fresh[each], len(tensors)))
        if fresh[each]
        else (tensors.index(each), value.dtype, value.device, None, None)
        for each, value in written.items()
    ]
    choices = [config.kwargs for config in _configs(kernel)] if len(grids) > 1 else [{}]
    settings = {
        "results": results,
        "arguments": placed(given),
        "constants": constants,
        "blocks": placed(blocks),
        "grids": list(zip(choices, placed(grids), strict=True)),
    }
    if (key := _digest(kernel, settings, tensors)) not in _KNOWN:
        code = _code(_untuned(kernel), [constants, [each.kwargs for each in _configs(kernel)]])
        doubt = next((why for sign, why in _DOUBTS.items() if re.search(sign, code)), None)
        _KNOWN[key] = Launch(_tuned_in_place(kernel), settings, doubt, "dot(" in code)

    sources = node.all_input_nodes
    node.target, node.args, node.kwargs = KERNEL, (key, tensors, numbers), {}
    node.meta |= {"val": list(written.values()), _nodes.DOUBT: _KNOWN[key].doubt}
    node.meta.pop("eager_input_vals", None)
    for user in list(node.users):
        user.args = node, list(written).index(given[str(user.args[1])])
    _drop_unread(sources)


def _separated(launch: Node, given: Mapping[str, Any]) -> dict[str, Node]:
    """Returns a node of its own for each argument that a pass has merged with a different tensor.

    Before it calls a custom partitioner, Inductor may replace `x.clone()` by `x`. A kernel that is
    given both must still get two tensors, or its writes to one would show in the other.
    """
    nodes: dict[Node, dict[torch.UntypedStorage, Node]] = {}
    separated = {}
    for name, storage in _torch.traced_storages(launch).items():
        by_storage = nodes.setdefault(merged := given[name], {storage: merged})
        if storage not in by_storage:
            by_storage[storage] = launch.graph.call_function(
                torch.ops.aten.alias.default, (merged,)
            )
            by_storage[storage].meta = launch.meta | {"val": _nodes.value(merged)}
            del by_storage[storage].meta["eager_input_vals"]
        separated[name] = by_storage[storage]
    return separated


def _layout(written: Node, sizes: Mapping[Any, Node]) -> tuple[list[Any], ...]:
    """Returns the shape and strides of an uninitialized tensor as op arguments, or else ()."""
    if not _EMPTY.fullmatch(_nodes.name(_nodes.base_of(written).target)):
        return ()
    layout = _nodes.value(written).shape, _nodes.value(written).stride()
    wanted = (_torch.expression(side) for sides in layout for side in sides)
    if not all(getattr(each, "free_symbols", set()) <= sizes.keys() for each in wanted):
        return ()
    return tuple([_torch.size_node(written.graph, n, sizes) for n in sides] for sides in layout)


def _drop_unread(nodes: Sequence[Node]) -> None:
    for node in nodes:
        is_idle = _nodes.is_view(node) or _EMPTY.fullmatch(_nodes.name(node.target))
        if is_idle and not node.users and not _torch.is_erased(node):
            sources = node.all_input_nodes
            node.graph.erase_node(node)
            _drop_unread(sources)


def _configs(kernel: Any) -> Sequence[Any]:
    return getattr(kernel, "configs", ())


def _untuned(kernel: Any) -> Any:
    return kernel.fn if _configs(kernel) else kernel


def _code(function: Any, arguments: Any) -> str:
    """Returns the source of a kernel and of all the kernels that it may call, without comments.

    It may call those that it names, and those among its `arguments` and their defaults.
    """
    from triton.language import constexpr

    found = [function]
    for each in found:
        names = each.fn.__code__.co_names
        scope = each.fn.__globals__ | inspect.getclosurevars(each.fn).nonlocals
        near = [scope.get(name) for name in (*names, *each.fn.__code__.co_freevars)]
        near += _torch.tree_leaves([arguments, each.fn.__defaults__])
        for value in near:
            if isinstance(value, constexpr):
                near += _torch.tree_leaves(value.value)
            elif inspect.ismodule(value) and value.__name__.partition(".")[0] != "triton":
                inner = (vars(value).get(name) for name in names)
                near += [x for x in inner if not any(x is known for known in near)]
            elif isinstance(value, type(function)) and not any(value is x for x in found):
                found.append(value)
    return "\n".join(ast.unparse(ast.parse(each.src)) for each in found)


def _digest(kernel: Any, settings: Mapping[str, Any], tensors: Sequence[Node]) -> str:
    """Returns a key that two launches share only if they are interchangeable."""
    tuning = [getattr(kernel, name, ()) for name in ("keys", "reset_to_zero", "restore_value")]
    configs = [config.all_kwargs() for config in _configs(kernel)]
    whole = [_untuned(kernel), tuning, configs, settings]
    named = map_aggregate(whole, lambda leaf: getattr(leaf, "cache_key", leaf))
    kinds = [_nodes.value(tensor).dtype for tensor in tensors]
    return hashlib.sha256(repr([named, kinds]).encode()).hexdigest()[:20]


def _tuned_in_place(kernel: Any) -> Any:
    """Returns the kernel, set to autotune without Triton's 256 MiB cache-flushing buffer."""
    if len(_configs(kernel)) < 2:
        return kernel
    from triton.runtime import driver

    def timed(*args: Any, **kwargs: Any) -> Any:
        nothing = torch.empty(0, device=driver.active.get_active_torch_device())
        with mock.patch.object(
            driver.active, "get_empty_cache_for_benchmark", return_value=nothing
        ):
            return kernel.do_bench(*args, **kwargs)

    own = copy.copy(kernel)  # The copy shares the autotuner's cache.
    own.do_bench = timed
    return own


def _run(key: str, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Any:
    return run_kernel(_KNOWN[key].kernel, tensors, numbers, **_KNOWN[key].settings)


def _results(key: str, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Any:
    return kernel_results(tensors, numbers, results=_KNOWN[key].settings["results"])


KERNEL = _torch.plain_op(
    "kernel", "(str key, Tensor[] tensors, Scalar[] numbers) -> Tensor[]", _run, _results
)
