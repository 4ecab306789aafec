"""Every private torch name that the app uses is in this package."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo import external_utils
from torch._dynamo.exc import (
    BackendCompilerFailed,
    RestartAnalysis,
    SkipFrame,
)
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.utils import (
    get_metrics_context,
)
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.descriptors import (
    PlainAOTInput,
    PlainAOTOutput,
    SubclassGetAttrAOTInput,
    TangentAOTInput,
)
from torch._guards import CompileContext, Guard, TracingContext
from torch._inductor.codecache import BypassFxGraphCache
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule
from torch.utils._python_dispatch import (
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)
from torch.utils._pytree import tree_leaves

__all__ = [
    "BackendCompilerFailed",
    "CustomPartitionerFn",
    "tree_leaves",
]

_IN_A_PROCESS = 4096
"""Compilations of one function for all backends: a long sweep, and still an end to a runaway."""
OptimizedModule = torch._dynamo.OptimizedModule
DYNAMO_SIGNALS = (RestartAnalysis, SkipFrame)
"""What a compiler raises to steer Dynamo, not to fail."""


def like_eager() -> AbstractContextManager[object]:
    """Returns AOTAutograd's settings under which a backward does what eager's does."""
    # Donated buffers break retain_graph. Backward is called outside autocast, as torch advises.
    patch: AbstractContextManager[object] = aot_config.patch(
        donated_buffer=False, backward_pass_autocast="off", enable_autograd_cache=False
    )
    return patch


def symbol_positions(inputs: Sequence[Any]) -> dict[str, int]:
    """Returns the position of each input that is a symbolic size which the data does not decide."""
    sizes = ((i, x.node) for i, x in enumerate(inputs) if isinstance(x, torch.SymInt))
    return {str(x.expr): i for i, x in sizes if x.expr.is_Symbol and isinstance(x.hint, int)}


def size_now(size: Any) -> int:
    return int(size if isinstance(size, int) else size.node.hint)


def with_lazy_bits(run: Any) -> Any:
    """Returns a boxed call in which kernels such as `pinv` get the lazy conjugation they use.

    AOTAutograd makes each first call under a dispatch mode, inside which torch ignores that.
    """

    def unwatched(inputs: list[Any]) -> Any:
        if type(_get_current_dispatch_mode()).__name__ != "_AnalyzeCustomOpInputOutputMode":
            return run(inputs)
        with _pop_mode_temporarily():
            return run(inputs)

    return as_boxed(unwatched)


def outside_autocast(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles and runs a backward with the dtypes that were traced.

    AOTAutograd turns autocast off for it only if that was on for the forward.
    """

    def call(function: Callable[..., Any], *args: Any) -> Any:
        with torch._C._DisableAutocast():
            return function(*args)

    return lambda *given: as_boxed(partial(call, call(compile_graph, *given)))


def donate_nothing() -> None:
    """Declares no buffer donated. Outside `like_eager`, torch reads an unset list as full."""
    context = TracingContext.try_get()
    if context is not None and context.fw_metadata is not None:
        context.fw_metadata.bw_donated_idxs = []


def like_eager_in_dynamo(budgeted: bool, lifted: bool) -> Callable[[], None]:
    """Applies Dynamo's settings for a step. Call the result to undo that.

    Dynamo counts a function's compilations for all backends together, so its limits are lifted and
    each backend counts its own. Under a budget it raises where it would run a frame uncompiled in
    silence. A logged message is then put off, since a break before the loss would keep the logits
    whole.
    """
    settings: dict[str, Any] = {"skip_nnmodule_hook_guards": False}
    for key in ("recompile_limit", "accumulated_recompile_limit") if lifted else ():
        settings[key] = max(_IN_A_PROCESS, getattr(dynamo_config, key))
    if budgeted:
        methods = vars(logging.Logger).items()  # Libraries add their own, such as `warning_once`.
        logs = {each for name, each in methods if name.startswith(("debug", "info", "warning"))}
        settings |= {
            "fail_on_recompile_limit_hit": True,
            "suppress_errors": False,
            "reorderable_logging_functions": logs | dynamo_config.reorderable_logging_functions,
        }
    undo: Callable[[], None] = dynamo_config._make_closure_patcher(**settings)()
    return undo


def recompile_limit() -> int:
    return int(dynamo_config.recompile_limit)


def is_last_compilation() -> bool:
    """True if Dynamo will refuse to compile the current frame once more."""
    current = CompileContext.current_compile_id()
    return bool(current and (current.frame_compile_id or 0) + 1 >= dynamo_config.recompile_limit)


def may_vary(tensor: torch.Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function in a form that Dynamo never traces, even under `torch.compile`."""
    reason = "it is a step of tightfit's, which would lose its budget inside another graph"
    disabled: Callable[..., Any] = torch._dynamo.disable(function, reason=reason)
    vars(disabled).pop("_torchdynamo_orig_callable", None)
    return disabled


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """Returns what was given to `torch.compile`, if the module came from there."""
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module


def recompile_unless(holds: Callable[[], bool], reason: str) -> None:
    """Adds a guard to the frame that Dynamo is compiling, which fails when `holds` is False."""

    def create(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [reason], None)

    if TracingContext.try_get() is not None:
        install_guard(Guard(GlobalStateSource(), create))


def guard_empty_hooks() -> None:
    """Has a hook that is added to a module of the frame being compiled cause a new trace."""
    if dynamo_config.skip_nnmodule_hook_guards and (context := TracingContext.try_get()):
        for guard in list(context.guards_context.dynamo_guards):
            if guard.create_fn is GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT:
                install_guard(guard.originating_source.make_guard(GuardBuilder.SEQUENCE_LENGTH))


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def optional_tangents(graph: GraphModule) -> list[tuple[list[int], int | None]]:
    """Returns the input positions of each incoming gradient, if a backward has several.

    A tensor subclass has one for each part. With them comes the position of the traced function's
    output that the gradient belongs to, if there is one.
    """
    found: dict[Any, list[int]] = {}
    for position, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        described = node.meta.get("desc")
        while hasattr(described, "base"):
            described = described.base
        if isinstance(described, TangentAOTInput):
            found.setdefault(described.output, []).append(position)
    pairs = [
        (parts, x.idx if isinstance(x, PlainAOTOutput) else None) for x, parts in found.items()
    ]
    return pairs if len(pairs) > 1 else []


def without_gradients_of(zeros: Sequence[torch.Tensor]) -> None:
    """Has the running autograd node return None for each gradient that it makes of these zeros."""
    storages = {each.untyped_storage() for each in zeros}

    def stands_in(gradient: Any) -> bool:
        if not hasattr(gradient, "__tensor_flatten__"):
            is_dense = isinstance(gradient, torch.Tensor) and torch._C._has_storage(gradient)
            return is_dense and gradient.untyped_storage() in storages
        return any(stands_in(getattr(gradient, name)) for name in gradient.__tensor_flatten__()[0])

    def hook(gradients: Sequence[Any], _: object) -> tuple[Any, ...]:
        handle.remove()
        return tuple(None if stands_in(each) else each for each in gradients)

    handle = torch._C._current_autograd_node().register_hook(hook)


def compile_context(autocast: bool = False) -> Callable[[], AbstractContextManager[None]]:
    """Returns a way back into the current compilation, for a graph that is compiled later.

    `autocast` leaves autocast as it is, for AOTAutograd to turn it off around the graph.
    """
    traced, compiling = TracingContext.try_get(), CompileContext.try_get()

    @contextmanager
    def resume() -> Iterator[None]:
        with (
            torch._guards.tracing(traced),
            torch._guards.compile_context(compiling),
            nullcontext() if autocast else torch._C._DisableAutocast(),
            get_metrics_context(),
        ):
            yield

    return resume


def has_symbols(values: Iterable[Any]) -> bool:
    return any(isinstance(value, torch.SymInt) for value in values)


def as_boxed(run: Any) -> Any:
    run._boxed_call = True
    return run


class _Uncacheable:
    def __reduce__(self) -> Any:
        raise BypassFxGraphCache("it calls ops that tightfit registers while it plans")

    def __deepcopy__(self, _: Any) -> "_Uncacheable":
        return self


def keep_out_of_caches(graph: GraphModule) -> None:
    """Has Inductor store no code for the graph, so that no cache hit skips the partitioner."""
    vars(graph)["tightfit_uncacheable"] = _Uncacheable()


def compile_in_place(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """Makes `call` what calling the module runs."""
    # In a parent, Dynamo goes straight to `forward` unless the plain call has been replaced.
    plain = partial(type(module)._call_impl, module)
    vars(module).update(_compiled_call_impl=call, _call_impl=plain)


def restore_call(module: torch.nn.Module, compiled: Callable[..., Any] | None) -> None:
    for name in ("_compiled_call_impl", "_call_impl", "_replicate_for_data_parallel"):
        vars(module).pop(name, None)
    if compiled is not None:
        vars(module)["_compiled_call_impl"] = compiled


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    return MethodType(type(module)._call_impl, module)


def with_a_frame(module: torch.nn.Module, call: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a module's call in a form that Dynamo traces even if the forward is torch's own.

    Dynamo starts in no frame of torch's, so older versions would leave a `Sequential` uncompiled.
    """
    is_torchs = str(getattr(module.forward, "__module__", "")).startswith("torch.nn.")
    return external_utils.wrap_inline(call) if is_torchs else call


def real_tensors() -> AbstractContextManager[object]:
    return unset_fake_temporarily()


def on_replication(module: torch.nn.Module, call: Callable[[], None]) -> None:
    """Has `nn.DataParallel` make that call where it would copy the module to another card."""
    vars(module)["_replicate_for_data_parallel"] = call


def process_group(name: Any) -> Any:
    return torch._C._distributed_c10d._resolve_process_group(name)


def cheapest_device(group: Any) -> str:
    """Returns the CPU if the group can use it, since reading a result there stalls no card."""
    return str(torch.distributed.distributed_c10d._get_object_coll_device(group))


def primal_positions(joint: GraphModule, arguments: Collection[int]) -> list[int]:
    """Returns where the function's `arguments`, or their inner tensors, are in the joint graph."""
    found = []
    for position, node in enumerate(joint.graph.find_nodes(op="placeholder")):
        described = node.meta.get("desc")
        while isinstance(described, SubclassGetAttrAOTInput):
            described = described.base
        if isinstance(described, PlainAOTInput) and described.idx in arguments:
            found.append(position)
    return found


def compiled_call(module: Any) -> Any:
    return getattr(module, "_compiled_call_impl", None)


def beside_the_graph() -> Any:
    """Returns a context for compiling a helper graph, whose strides AOTAutograd must ignore."""
    return torch._guards.TracingContext.report_output_strides()


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def forget_sides(graph: torch.fx.GraphModule) -> None:
    """Untags a graph that has no backward. AOTAutograd tags its writes as a backward's."""
    for node in graph.graph.nodes:
        node.meta.pop("partitioner_tag", None)
