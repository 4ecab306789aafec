"""Every private torch name that this package uses."""

import bisect
import copy
import functools
import operator
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule, _make_graph_module
from torch.fx.graph import _BoxedCodeGen

from tightfit_regional._compiler import Boxed

_UNKNOWN_SIZE = 1024
"""Stands for a size that depends on the data. The planner assumes the same."""

to_copy = torch.ops.aten._to_copy.default

torch.library.define("tightfit::store", "(Tensor value) -> ()")
torch.library.register_fake("tightfit::store", lambda value: None)


def boxed(graph: GraphModule) -> Boxed:
    """Returns `graph` as a function that takes a list of inputs and empties it."""
    graph.graph.set_codegen(_BoxedCodeGen())
    graph.recompile()

    def run(inputs: list[Any]) -> Sequence[Any]:
        outputs: Sequence[Any] = graph.forward(inputs)
        return outputs

    return as_boxed(run)


def as_boxed(run: Boxed) -> Boxed:
    """Tells AOTAutograd that `run` takes one list."""
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def module(root: GraphModule, graph: torch.fx.Graph) -> GraphModule:
    """Returns a module for `graph` with `root`'s attributes. Its code is written lazily."""
    made: GraphModule = _make_graph_module(root, graph)
    return made


def is_view_op(target: Any) -> bool:
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return False
    undeclared = ("aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes")
    return bool(target.is_view) or target._schema.name in undeclared


def returns_only_aliases(target: Any) -> bool:
    results = target._schema.returns if isinstance(target, torch._ops.OpOverload) else ()
    return bool(results) and all(r.alias_info and r.alias_info.is_write for r in results)


def is_functional_op(target: Any) -> bool:
    return (
        isinstance(target, torch._ops.OpOverload)
        and not target._schema.is_mutable
        and "c10d" not in target.namespace
        and target.namespace != "_dtensor"
        and target not in torch.fx.node._side_effectful_functions
    )


def is_functional_hop(target: Any) -> bool:
    """True if `target` is a higher-order op whose only effect is to run its subgraphs."""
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
    """Returns an op's arguments by name, defaults included."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def argument_types(node: torch.fx.Node) -> dict[str, str]:
    """Returns an op's argument types by name, as TorchScript spells them."""
    declared = node.target._schema.arguments  # type: ignore[union-attr]
    return {argument.name: argument.type.annotation_str for argument in declared}


def aten_decompositions(names: Sequence[str]) -> dict[Any, Any]:
    from torch._decomp import get_decompositions

    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in names]))


def script(source: str, name: str) -> Any:
    """Compiles a function from TorchScript source. torch 2.16 has no public `torch.jit.script`."""
    names = {"torch": torch, "annotate": torch.jit.annotate, "Tensor": torch.Tensor}
    unit: Any = torch._C.CompilationUnit()
    unit.define(source, names.get)
    return unit.find_function(name)


def script_list(tensors: list[torch.Tensor]) -> Any:
    """Returns a list that TorchScript receives by reference."""
    return torch._C.ScriptList(tensors)


def inductor_settings() -> Sequence[str]:
    """Returns every key of Inductor's config. Nested keys are joined with a dot."""
    from torch._inductor import config

    return list(config._config)  # type: ignore[attr-defined]


def inductor_setting(key: str) -> Any:
    from torch._inductor import config

    return operator.attrgetter(key)(config)


@contextmanager
def region_scope(values: Sequence[Any], configs: Mapping[str, Any]) -> Iterator[Any]:
    """Sets Inductor up to compile a region, and yields the fake mode of `values`."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.convert_frame import compile_lock
    from torch._guards import TracingContext, tracing
    from torch._inductor import config
    from torch._inductor.virtualized import V
    from torch._subclasses.fake_tensor import FakeTensor

    mode = next(value.fake_mode for value in values if isinstance(value, FakeTensor))
    # The whole graph's tracing context describes other inputs, and would record our output strides.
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
    import torch._inductor.lowering  # noqa: F401  Some decompositions need it imported.
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def compile_region(
    graph: GraphModule, inputs: Sequence[Any], strides: Sequence[Any], is_backward: bool
) -> Boxed:
    """Compiles a decomposed graph with Inductor. Its outputs will have exactly these strides."""
    from torch._inductor.compile_fx import compile_fx_inner, get_cuda_device_context

    output = graph.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(strides)))
    output.meta["original_output_strides"] = list(strides)
    with get_cuda_device_context(graph):
        compiled: Boxed = compile_fx_inner(graph, inputs, is_backward=is_backward)
    return compiled


@contextmanager
def inductor_tracing(configs: Mapping[str, Any]) -> Iterator[None]:
    from torch._dispatch.python import enable_python_dispatcher
    from torch._functorch import config as aot_config
    from torch._inductor import config

    with (
        config.patch(dict(configs)),
        aot_config.patch(unlift_effect_tokens=True),
        enable_python_dispatcher(),
    ):
        yield


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder

    try:
        return bool(cpp_builder.get_cpp_compiler())
    except RuntimeError:
        return False


def joint_passes(
    graph: GraphModule, values: Sequence[Any], configs: Mapping[str, Any]
) -> GraphModule:
    from torch._guards import detect_fake_mode
    from torch._inductor import compile_fx, config
    from torch._inductor.virtualized import V

    device = next((value.device for value in values if isinstance(value, torch.Tensor)), None)
    with (
        config.patch(dict(configs)),
        V.set_fake_mode(detect_fake_mode(values)),
        compile_fx.get_cuda_device_context(graph),
    ):
        return compile_fx._recursive_joint_graph_passes(graph, True, device) or graph


_ORDINARY = torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool


def has_generated_kernel(node: torch.fx.Node) -> bool:
    """True if Inductor has a lowering for the op, other than calling ATen."""
    from torch._inductor import config, lowering

    if not isinstance(node.target, torch._ops.OpOverload):
        return False
    if node.target in lowering.fallbacks or node.target not in lowering.lowerings:
        return False
    values = (each.meta.get("val") for each in (node, *node.all_input_nodes))
    is_ordinary = not config.disable_cpp_codegen and all(map(_is_ordinary, values))
    return is_ordinary or not lowering.fallback_node_due_to_unsupported_type(node)


def _is_ordinary(value: Any) -> bool:
    """True for a dense tensor of a common dtype, for which Inductor always has kernels.

    Asking Inductor about every node would take a tenth of the planning time.
    """
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    device: Any = getattr(value, "fake_device", None) or getattr(value, "device", None)
    return is_dense and device.type != "meta" and value.dtype in _ORDINARY


def leave_to_aten(ops: Iterable[Any]) -> None:
    """Makes Inductor call ATen for each of `ops` that has no lowering."""
    from torch._inductor import lowering

    for op in ops:
        if op not in lowering.lowerings:
            lowering.make_fallback(op, warn=False, override_decomp=True)
            if getattr(op, "wraps_one_op", False):
                lowering.lowerings[op] = _with_aligned_results(lowering.lowerings[op])


def _with_aligned_results(lower: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the lowering of a replayed random op, so that its results count as aligned.

    They are new tensors. But the op reads a generator state on the CPU, so Inductor would treat
    them as unaligned, and copy attention's seed in a GPU kernel. That seed is really on the CPU,
    although its fake tensor says otherwise.
    """
    from torch._inductor.virtualized import V

    @functools.wraps(lower)
    def lowered(*args: Any, **kwargs: Any) -> Any:
        before = set(V.graph.unaligned_buffers)
        results = lower(*args, **kwargs)
        V.graph.unaligned_buffers &= before
        return results

    return lowered


@functools.cache
def store_op() -> Any:
    """Returns an op whose only effect is that Inductor writes its argument to a buffer there."""
    from torch._inductor import lowering

    op = torch.ops.tightfit.store.default
    torch.fx.node.has_side_effect(op)

    def realize(value: Any) -> None:
        value.realize()

    lowering.register_lowering(op, type_promotion_kind=None)(realize)
    return op


def graph_pass(run: Callable[[torch.fx.Graph], None], key: str) -> Any:
    """Returns `run` as a post-grad pass, which Inductor's cache identifies by `key`."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Pass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            run(graph)

        def uuid(self) -> str:
            return key

    return Pass()


@contextmanager
def fusion_between_library_calls() -> Iterator[None]:
    """Stops Inductor from fusing two loops that have a library call between them."""
    from torch._inductor.choices import InductorChoices
    from torch._inductor.virtualized import V

    calls: dict[Any, list[int]] = {}

    class Choices(InductorChoices):
        @staticmethod
        def can_fuse(scheduler: Any, node1: Any, node2: Any, *rest: Any, **more: Any) -> bool:
            if scheduler not in calls:
                calls[scheduler] = sorted(n.min_order for n in scheduler.nodes if n.is_extern())
            first = bisect.bisect(calls[scheduler], min(node1.min_order, node2.min_order))
            last = bisect.bisect_left(calls[scheduler], max(node1.max_order, node2.max_order))
            return last <= first and InductorChoices.can_fuse(
                scheduler, node1, node2, *rest, **more
            )

    with V.set_choices_handler(Choices()):
        yield


def compile_whole(
    graph: GraphModule, inputs: Sequence[Any], role: str, configs: Mapping[str, Any]
) -> Boxed:
    """Compiles a graph from AOTAutograd with Inductor."""
    from torch._dynamo.convert_frame import compile_lock
    from torch._inductor import compile_fx, config

    output = graph.graph.output_node()
    described = output.meta.get("desc", ())
    saved = {i for i, what in enumerate(described) if type(what).__name__.startswith("SavedFor")}
    results = enumerate(torch.utils._pytree.tree_leaves(output.args))
    visible = [i for i, node in results if isinstance(node, torch.fx.Node) and i not in saved]
    output.meta["user_visible_output_idxs"] = visible
    compile_fx._recursive_record_user_visible_output_idxs(graph)
    compile_fx._recursive_record_original_output_strides(graph)
    placeholders = enumerate(graph.graph.find_nodes(op="placeholder"))
    with compile_lock, config.patch(dict(configs)), compile_fx.get_cuda_device_context(graph):
        compiled: Boxed = compile_fx.compile_fx_inner(
            graph,
            inputs,
            static_input_idxs=[i for i, node in placeholders if node.meta.get("is_static_input")],
            is_backward=role == "backward",
            is_inference=role == "inference",
        )
    return compiled


@contextmanager
def apart_from_the_graph(values: Sequence[Any]) -> Iterator[None]:
    """Gives a piece a new tracing context, since the whole graph's describes other inputs."""
    from torch._guards import TracingContext, detect_fake_mode, tracing

    with tracing(TracingContext(detect_fake_mode(values))):
        yield


def own_values(graph: GraphModule) -> list[Any]:
    """Gives each input of `graph` a new fake tensor, and returns the inputs' values.

    Inductor would treat two inputs that share a fake tensor as aliases.
    """
    for node in (inputs := graph.graph.find_nodes(op="placeholder")):
        if hasattr(value := node.meta["val"], "fake_mode"):
            shape, steps, offset = value.shape, value.stride(), value.storage_offset()
            size = offset + 1 + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
            with value.fake_mode:
                node.meta["val"] = value.new_empty(size).as_strided(shape, steps, offset)
    return [node.meta["val"] for node in inputs]


def trace_of(values: Sequence[Any]) -> str:
    """Returns a cache key for torch's global settings and the shape environment of `values`."""
    from torch.fx.experimental.symbolic_shapes import has_free_symbols

    settings = f"{torch.get_num_threads()} {torch.are_deterministic_algorithms_enabled()}"
    tensors = [value for value in values if hasattr(value, "fake_mode")]
    sized = torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    if not has_free_symbols([value for value in values if isinstance(value, sized)]):
        return settings
    env = tensors[0].fake_mode.shape_env
    return f"{settings} {vars(env).setdefault('tightfit_name', uuid.uuid4().hex)}"


def cpp_kernel(types: Sequence[str], source: str) -> Callable[..., None]:
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    kernel: Callable[..., None] = CppPythonBindingsCodeCache.load_pybinding(list(types), source)
    return kernel


def load(source: str, lowered: Any, cpp: Callable[[Sequence[str], str], Any]) -> Boxed:
    """Returns the result of `generate` as a function. Its C++ kernels come from `cpp`."""
    from unittest import mock

    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.utils import align_inputs_from_check_idxs
    from torch.utils._ordered_set import OrderedSet

    with mock.patch.object(AsyncCompile, "cpp_pybinding", staticmethod(cpp)):
        key, path = PyCodeCache.write(source)
        call: Boxed = PyCodeCache.load_by_key_path(key, path, attrs=lowered.constants).call
    # Before torch 2.12, the generated code leaves misaligned inputs for a wrapper to copy.
    if (checked := lowered.inputs_to_check) and "misaligned(" not in source:
        call = align_inputs_from_check_idxs(call, checked, OrderedSet())
    return call


class _Generated(BaseException):
    """Carries generated code out of Inductor, which would report an `Exception` as a crash."""


def generate(graph: GraphModule, compile_graph: Callable[[], object]) -> tuple[str, Any]:
    """Runs `compile_graph`, and stops Inductor before it builds any kernel of `graph`.

    Returns the Python source and the `GraphLowering`. A graph that calls nothing has neither,
    because Inductor runs it as it is.
    """
    from unittest import mock

    from torch._inductor import config
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    def stop(source: str) -> None:
        if V.graph.name is None:  # Autotuning compiles candidates too, and names them.
            raise _Generated(source, V.graph)

    has_calls = any(node.op.startswith("call") for node in graph.graph.nodes)
    uncached = config.patch(
        fx_graph_cache=False, fx_graph_remote_cache=False, cpp_wrapper=False, graph_partition=False
    )
    try:
        with uncached, mock.patch.object(GraphLowering, "save_output_code", staticmethod(stop)):
            compile_graph()
    except _Generated as generated:
        return generated.args[0], generated.args[1]
    if has_calls:
        raise RuntimeError(
            f"Inductor in torch {torch.__version__} compiled a graph without showing tightfit its "
            "code, so the graph's memory is unknown. Use a torch version that tightfit supports, "
            "or put `compiler: eager` in the spec's `compile` section."
        )
    return "", None


def copy_of(graph: GraphModule) -> GraphModule:
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    with unset_fake_temporarily():
        return copy.deepcopy(graph)


def with_own_nodes(graph: GraphModule) -> GraphModule:
    """Returns a copy of `graph` that shares its attributes. Its code is written lazily."""
    return _LazyGraphModule(graph, copy.deepcopy(graph.graph))


def ir() -> Any:
    from torch._inductor import ir

    return ir


def generated_code(compiled: Any) -> tuple[Any, str, frozenset[int]] | None:
    """Returns the function, source and mutated inputs of a result of `compile_fx_inner`."""
    from torch._inductor.output_code import CompiledFxGraph

    if not isinstance(compiled, CompiledFxGraph):
        return None
    return compiled.current_callable, compiled.source_code, frozenset(compiled.mutated_input_idxs)


@contextmanager
def new_fake_mode() -> Iterator[None]:
    from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily

    with unset_fake_temporarily(), FakeTensorMode():
        yield


def traced_sizes(values: Sequence[Any]) -> dict[str, int]:
    """Returns the number that each size symbol of these tensors was traced at, by name."""
    from torch.fx.experimental.symbolic_shapes import free_symbols

    sizes = {}
    for value in (value for value in values if hasattr(value, "fake_mode")):
        for symbol in free_symbols(value):
            env = value.fake_mode.shape_env
            hints = getattr(env, "backed_var_to_val", None) or env.var_to_val
            sizes[symbol.name] = int(hints.get(symbol, _UNKNOWN_SIZE))
    return sizes


def has_built_cpp() -> bool:
    """True if Inductor has already built a C++ kernel in this process."""
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    return bool(CppPythonBindingsCodeCache.cache)


def empty_kernel_builder() -> Callable[[], object]:
    """Returns a function that makes Inductor probe the CPU and precompile its C++ header."""
    import torch.utils.cpp_extension  # noqa: F401  Two threads must not import it at once.
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    source = '#include <torch/csrc/inductor/cpp_prefix.h>\nextern "C" void kernel(float* p) {}\n'
    return lambda: CppPythonBindingsCodeCache.load_pybinding(["float*"], source)
