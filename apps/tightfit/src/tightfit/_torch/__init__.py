"""Every private torch name that the app uses."""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import FrameType, MethodType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import (
    BackendCompilerFailed,
    FailOnRecompileLimitHit,
    RestartAnalysis,
    SkipFrame,
)
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.utils import (
    get_metrics_context,
    guard_failures,
)
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.descriptors import (
    PlainAOTInput,
    PlainAOTOutput,
    SubclassGetAttrAOTInput,
    TangentAOTInput,
)
from torch._guards import CompileContext, Guard, TracingContext
from torch._inductor import config as inductor_config
from torch._inductor.codecache import BypassFxGraphCache
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _make_graph_module
from torch.multiprocessing.reductions import StorageWeakRef
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import (
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)
from torch.utils._pytree import tree_leaves

__all__ = [
    "BackendCompilerFailed",
    "CustomPartitionerFn",
    "FailOnRecompileLimitHit",
    "cache_dir",
    "tree_leaves",
]

_IN_A_PROCESS = 4096
"""Compilations of one function for all backends: a long sweep, and still an end to a runaway."""
_SKIP_ALL = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
OptimizedModule = torch._dynamo.OptimizedModule
DYNAMO_SIGNALS = (RestartAnalysis, SkipFrame)
"""What a compiler raises to steer Dynamo, not to fail."""


def like_eager() -> AbstractContextManager[object]:
    """AOTAutograd's settings under which a backward does what eager's does."""
    # Donated buffers break retain_graph. Backward is called outside autocast, as torch advises.
    patch: AbstractContextManager[object] = aot_config.patch(
        donated_buffer=False, backward_pass_autocast="off", enable_autograd_cache=False
    )
    return patch


def symbol_positions(inputs: Sequence[Any]) -> dict[str, int]:
    """Of the sizes that are plain symbols, and that the data does not decide."""
    sizes = ((i, x.node) for i, x in enumerate(inputs) if isinstance(x, torch.SymInt))
    return {str(x.expr): i for i, x in sizes if x.expr.is_Symbol and isinstance(x.hint, int)}


def size_now(size: Any) -> int:
    return int(size if isinstance(size, int) else size.node.hint)


def size_guess(size: Any) -> int:
    """What it was in tracing, or 0 if the data decides it."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def module(root: GraphModule, graph: torch.fx.Graph) -> GraphModule:
    """`graph` with the attributes that it reads from `root`. Its code is written when first run."""
    made: GraphModule = _make_graph_module(root, graph)
    return made


def with_lazy_bits(run: Any) -> Any:
    """A boxed call in which kernels such as `pinv` get the lazy conjugation that they use.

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
    """A backward that runs outside `like_eager` takes an unset list of donations for a full one."""
    context = TracingContext.try_get()
    if context is not None and context.fw_metadata is not None:
        context.fw_metadata.bw_donated_idxs = []


def like_eager_in_dynamo(budgeted: bool, lifted: bool) -> Callable[[], None]:
    """Applies Dynamo's settings for a step. Call the result to undo that.

    Dynamo counts a function's compilations for all backends together, so its limits are lifted and
    each backend counts its own. Under a budget it raises where it would run a frame uncompiled.
    A logged message is then put off, since a break before the loss would keep the logits whole.
    """
    settings: dict[str, Any] = {"skip_nnmodule_hook_guards": False}
    for key in ("recompile_limit", "accumulated_recompile_limit") if lifted else ():
        settings[key] = max(_IN_A_PROCESS, getattr(dynamo_config, key))
    if budgeted:
        methods = "debug", "info", "warning", "info_once", "warning_once"  # transformers adds two.
        logs = {getattr(logging.Logger, name) for name in methods if hasattr(logging.Logger, name)}
        settings |= {
            "fail_on_recompile_limit_hit": True,
            "suppress_errors": False,
            "reorderable_logging_functions": logs | dynamo_config.reorderable_logging_functions,
        }
    undo: Callable[[], None] = dynamo_config._make_closure_patcher(**settings)()
    return undo


def compiling_under(
    compiled: Any, settings: Callable[[Callable[[], str]], AbstractContextManager[None]]
) -> Any:
    """Has a result of `torch.compile` apply those settings whenever it compiles a frame.

    They are given a way to ask why the frame's earlier graphs, if any, did not serve.
    Applied around each call instead, they would cost more than all the other checks together.
    An autograd function that Dynamo could not trace runs as written, where its memory is measured.
    """

    class CatchErrorsWrapper(convert_frame.CatchErrorsWrapper):  # The tracker knows it by name.
        def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(next(iter(frame.f_locals.values()), None), torch._C._FunctionBase):
                return ConvertFrameReturn(_SKIP_ALL, apply_to_code=False)
            known = len(guard_failures.get(frame.f_code, ()))
            with settings(partial(_first_reason, frame.f_code, known)):
                return super().__call__(frame, *args, **kwargs)

    if isinstance(compiled, OptimizedModule):
        callback = compiled.dynamo_ctx.callback
    else:  # With Dynamo disabled it is the user's own function.
        is_wrapper = hasattr(compiled, "get_compiler_config")
        callback = inspect.getclosurevars(compiled).nonlocals["callback"] if is_wrapper else None
    if callback is not None:
        callback.__class__ = CatchErrorsWrapper
    return compiled


def _first_reason(code: Any, start: int) -> str:
    """Without the number of the compilation, and the hints that follow."""
    reasons = (str(each).partition(": ")[2] for each in guard_failures.get(code, [])[start:])
    found = (
        each for each in reasons if "BACKEND_MATCH" not in each and "check_backend" not in each
    )
    return re.split(r"\s+#|\n|; ", next(found, ""))[0][:200]


def recompile_limit() -> int:
    return int(dynamo_config.recompile_limit)


def compiling_frame() -> tuple[object, object] | None:
    """Which function Dynamo is compiling, and which of its compilations this is."""
    current = CompileContext.current_compile_id()
    return (current.frame_id, current.frame_compile_id) if current else None


def is_last_compilation() -> bool:
    """Whether Dynamo will refuse to compile the current frame once more."""
    current = CompileContext.current_compile_id()
    return bool(current and (current.frame_compile_id or 0) + 1 >= dynamo_config.recompile_limit)


def may_vary(tensor: torch.Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo does not look inside the result, even if it is given to `torch.compile`."""
    reason = "it is a step of tightfit's, which would lose its budget inside another graph"
    disabled: Callable[..., Any] = torch._dynamo.disable(function, reason=reason)
    vars(disabled).pop("_torchdynamo_orig_callable", None)
    return disabled


def trace_only_callees(function: Any) -> None:
    """Dynamo neither inlines nor compiles it, and still compiles what it calls."""
    vars(function)["_torchdynamo_disable"] = True
    skip_code(function.__code__)


def never_compile(function: Any) -> None:
    """Where Dynamo cannot inline it, it compiles no part of it, nor of what it calls."""
    set_code_exec_strategy(function.__code__, _SKIP_ALL)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """What was given to `torch.compile`, if the module came from there."""
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module


def local_bytes(tensor: torch.Tensor) -> int:
    """The size of a tensor, or of this rank's shard of it."""
    local = getattr(tensor, "_local_tensor", tensor)
    return int(local.numel() * local.element_size())


def caches_disabled() -> bool:
    return bool(inductor_config.force_disable_caches)


def inductor_settings() -> str:
    settings = inductor_config.get_config_copy()
    return repr({key: value for key, value in settings.items() if not callable(value)})


def recompile_unless(holds: Callable[[], bool], reason: str) -> None:
    """Guards the frame that Dynamo is compiling."""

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
    """Where a backward takes each incoming gradient, if it has several. A subclass has parts.

    With each comes the position of its output in the traced function's, if it is one of those.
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
    """Has the running autograd node give None for each subclass that it makes of those."""
    storages = set(map(storage_id, zeros))

    def stands_in(gradient: Any) -> bool:
        if not hasattr(gradient, "__tensor_flatten__"):
            return has_storage(gradient) and storage_id(gradient) in storages
        return any(stands_in(getattr(gradient, name)) for name in gradient.__tensor_flatten__()[0])

    def hook(gradients: Sequence[Any], _: object) -> tuple[Any, ...]:
        handle.remove()
        return tuple(None if stands_in(each) else each for each in gradients)

    handle = torch._C._current_autograd_node().register_hook(hook)


def compile_context(autocast: bool = False) -> Callable[[], AbstractContextManager[None]]:
    """A way back into the current compilation, for a graph that is compiled when first needed.

    With `autocast` that stays as it is: AOTAutograd reads it, to turn it off around the graph.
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


def drop_spare_results(graph: GraphModule) -> None:
    """Has each `autograd.Function` in a graph from Dynamo return only what it does in eager.

    In torch 2.11 it also returns its intermediates. One may be the base of its real result, and
    AOTAutograd may then send the gradient to that base, where the backward does not look for it.
    """
    for call, forward, backward in _custom_functions(graph):
        output = forward.graph.output_node()
        results, saved = output.args[0]
        kept = {user.args[1] for user in call.users} | {*call.kwargs["non_differentiable_idx"]}
        gradients = enumerate(backward.graph.find_nodes(op="placeholder"))
        spare = {i for i, node in gradients if node.name.startswith("unused_")} - kept
        if spare:
            output.args = (
                (tuple(None if i in spare else x for i, x in enumerate(results)), saved),
            )
            forward.recompile()


def _custom_functions(graph: GraphModule) -> Iterator[tuple[Any, Any, GraphModule]]:
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if getattr(node.target, "__name__", "") == "autograd_function_apply":
                forward, backward = (getattr(module, each.target) for each in node.args[:2])
                yield node, forward, backward


class _Uncacheable:
    def __reduce__(self) -> Any:
        raise BypassFxGraphCache("it calls ops that tightfit registers while it plans")

    def __deepcopy__(self, _: Any) -> "_Uncacheable":
        return self


def keep_out_of_caches(graph: GraphModule) -> None:
    """Inductor then stores no code for it, and so AOTAutograd's cache cannot skip a partitioner."""
    vars(graph)["tightfit_uncacheable"] = _Uncacheable()


def bodies_of(node: Node) -> list[GraphModule]:
    """The subgraphs that a node of a graph from Dynamo calls."""
    owner, names = node.graph.owning_module, (x for x in node.all_input_nodes if x.op == "get_attr")
    parts = (getattr(owner, str(each.target), None) for each in names)
    return [each for each in parts if isinstance(each, GraphModule)]


def function_parts(node: Node) -> tuple[list[Node], list[Node]] | None:
    """If it calls an `autograd.Function`: what its forward returns, and what that saves."""
    if getattr(node.target, "__name__", "") != "autograd_function_apply":
        return None
    forward, backward = bodies_of(node)
    output: Any = forward.graph.output_node()
    results, saved = output.args[0]
    inputs = backward.graph.find_nodes(op="placeholder")
    returned = [each for each in tree_leaves(results) if isinstance(each, Node)]
    return returned, inputs[len(inputs) - len(saved) :]


def written_through_data(graph: GraphModule) -> list[int]:
    """The positions of the inputs that a graph from Dynamo changes through their `.data`."""

    def writes(user: Node, node: Node) -> bool:
        name = getattr(user.target, "__name__", "")
        if name == "_get_data_attr":
            return was_written(user.meta["example_value"])
        return name in ("set_", "shallow_copy_data_") and user.args[0] is node

    inputs = enumerate(graph.graph.find_nodes(op="placeholder"))
    return [i for i, node in inputs if any(writes(user, node) for user in node.users)]


def around_data(
    on_alias: Callable[[torch.Tensor, torch.Tensor], None],
    before_replacing: Callable[[torch.Tensor, torch.Tensor], None],
) -> None:
    """Shows them each `tensor.data` and `tensor.data = new` that the process runs uncompiled."""
    own = vars(torch._C.TensorBase)["data"]

    class Data:
        """To `__torch_function__` and to Dynamo it is still torch's own."""

        def __get__(self, tensor: torch.Tensor | None, kind: type | None = None) -> Any:
            if tensor is None:
                return own
            alias = own.__get__(tensor)
            with torch._C.DisableTorchFunction():
                on_alias(tensor, alias)
            return alias

        def __set__(self, tensor: torch.Tensor, new: Any) -> None:
            if isinstance(new, torch.Tensor):
                before_replacing(tensor, new)
            own.__set__(tensor, new)

        __delete__ = own.__delete__

        def __eq__(self, other: object) -> bool:
            return other is own or other is self

        def __hash__(self) -> int:
            return hash(own)

    for method in (Data.__get__, Data.__set__):
        never_compile(method)
    torch.Tensor.data = Data()  # type: ignore[assignment]


def has_storage(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and torch._C._has_storage(tensor)


def weak_storage(tensor: torch.Tensor) -> object:
    return StorageWeakRef(tensor.untyped_storage())


def was_written(fake: torch.Tensor) -> bool:
    return bool(fake._version)


def version(tensor: torch.Tensor) -> int:
    return int(tensor._version)


def storage_id(tensor: torch.Tensor) -> int:
    """Under `vmap` or `grad`, that of the tensor inside."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return int(tensor.untyped_storage()._cdata)


def compile_in_place(module: torch.nn.Module, call: Callable[..., Any]) -> None:
    """In a parent, Dynamo goes straight to `forward` unless the plain call has been replaced."""
    plain = partial(type(module)._call_impl, module)
    vars(module).update(_compiled_call_impl=call, _call_impl=plain)


def restore_call(module: torch.nn.Module, compiled: Callable[..., Any] | None) -> None:
    for name in ("_compiled_call_impl", "_call_impl", "_replicate_for_data_parallel"):
        vars(module).pop(name, None)
    if compiled is not None:
        vars(module)["_compiled_call_impl"] = compiled


def plain_call(module: torch.nn.Module) -> Callable[..., Any]:
    return MethodType(type(module)._call_impl, module)


def forward_hooks(module: torch.nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def packs_saved_tensors() -> bool:
    """As inside a checkpoint, which will repeat the call as it was first made."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def keeps_graph() -> bool:
    """Whether the running backward was given `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def is_static(value: object) -> bool:
    """Whether Dynamo takes an input for a module's parameter or buffer."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def is_opaque(target: object) -> bool:
    """Whether a graph's function is an operator from outside ATen, or runs a graph of its own."""
    if isinstance(target, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return not str(target).startswith("aten.")
    return isinstance(target, torch._ops.OperatorBase)


def is_pointwise_or_view(name: str) -> bool:
    """Of the ATen operator with that name, if there is one. No random operator is."""
    packet = getattr(torch.ops.aten, name, None)
    forms = [getattr(packet, form) for form in getattr(packet, "overloads", list)()]
    if any(torch.Tag.nondeterministic_seeded in form.tags for form in forms):
        return False
    return any(form.is_view or torch.Tag.pointwise in form.tags for form in forms)


def has_hooks_after_storing(leaf: torch.Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def before_updates(hook: Callable[..., None]) -> None:
    """Shows it the optimizer and the arguments of each `step()` in the process."""
    register_optimizer_step_pre_hook(torch._dynamo.disable(hook))


def before_backward_of(tensor: Any, hook: Callable[[Any], None]) -> None:
    tensor.grad_fn.register_prehook(hook)


def after_backward(call: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(call)


def user_hooks(tensor: torch.Tensor) -> Any:
    return tensor._backward_hooks


def edge_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Its place in the autograd graph, in a form that keeps nothing alive."""
    return node_id(tensor.grad_fn), tensor.output_nr


def node_id(node: Any) -> int:
    return int(node._sequence_nr())


def thread_frames() -> list[FrameType]:
    return list(sys._current_frames().values())


def real_tensors() -> AbstractContextManager[object]:
    return unset_fake_temporarily()


def on_replication(module: torch.nn.Module, call: Callable[[], None]) -> None:
    """Has `nn.DataParallel` make that call where it would copy the module to another card."""
    vars(module)["_replicate_for_data_parallel"] = call


def process_group(name: Any) -> Any:
    return torch._C._distributed_c10d._resolve_process_group(name)


def cheapest_device(group: Any) -> str:
    """The CPU if the group can use it, since reading a result there stalls no accelerator."""
    return str(torch.distributed.distributed_c10d._get_object_coll_device(group))


def primal_positions(joint: GraphModule, arguments: Collection[int]) -> list[int]:
    """Where the traced function's `arguments`, or their inner tensors, are in the joint graph."""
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
    """A context for compiling a helper, whose strides AOTAutograd must not take for its graph's."""
    return torch._guards.TracingContext.report_output_strides()
