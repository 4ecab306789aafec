"""Every private torch name that the app uses."""

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import sympy
import torch
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo import config as dynamo_config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import (
    BackendCompilerFailed,
    FailOnRecompileLimitHit,
    RestartAnalysis,
    SkipFrame,
)
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.utils import get_metrics_context
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.descriptors import (
    PlainAOTInput,
    SubclassGetAttrAOTInput,
    TangentAOTInput,
)
from torch._guards import CompileContext, Guard, TracingContext
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomPartitionerFn
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch._subclasses.fake_tensor import FakeTensor, is_fake, unset_fake_temporarily
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

__all__ = [
    "BackendCompilerFailed",
    "CustomPartitionerFn",
    "FailOnRecompileLimitHit",
    "FakeTensor",
    "aot_autograd",
    "cache_dir",
    "is_fake",
    "tree_leaves",
]

DYNAMO_SIGNALS = (RestartAnalysis, SkipFrame)
"""What a compiler raises to steer Dynamo, not to fail."""


def like_eager() -> AbstractContextManager[object]:
    """AOTAutograd's settings under which a backward does what eager's does."""
    # Donated buffers break retain_graph. Backward is called outside autocast, as torch advises.
    patch: AbstractContextManager[object] = aot_config.patch(
        donated_buffer=False, backward_pass_autocast="off", enable_autograd_cache=False
    )
    return patch


def donate_nothing() -> None:
    """A backward that runs outside `like_eager` takes an unset list of donations for a full one."""
    context = TracingContext.try_get()
    if context is not None and context.fw_metadata is not None:
        context.fw_metadata.bw_donated_idxs = []


def never_eager(compilations: int) -> Callable[[], Callable[[], None]]:
    """Makes Dynamo raise where it would run a frame uncompiled. Call the result to undo that.

    A logged message is put off too, since a break before the loss would keep the logits whole.
    """
    methods = ("debug", "info", "warning", "info_once", "warning_once")  # transformers adds two.
    logs = {getattr(logging.Logger, name) for name in methods if hasattr(logging.Logger, name)}
    patcher: Callable[[], Callable[[], None]] = dynamo_config._make_closure_patcher(
        recompile_limit=max(compilations, dynamo_config.recompile_limit),
        fail_on_recompile_limit_hit=True,
        suppress_errors=False,
        reorderable_logging_functions=logs | dynamo_config.reorderable_logging_functions,
    )
    return patcher


def is_last_compilation() -> bool:
    """Whether Dynamo will refuse to compile the current frame once more."""
    current = CompileContext.current_compile_id()
    return bool(current and (current.frame_compile_id or 0) + 1 >= dynamo_config.recompile_limit)


def may_vary(tensor: torch.Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo does not look inside the result, even if it is given to `torch.compile`."""
    disabled: Callable[..., Any] = torch._dynamo.disable(function)
    vars(disabled).pop("_torchdynamo_orig_callable", None)
    return disabled


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """What was given to `torch.compile`, if the module came from there."""
    return module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module


def local_bytes(tensor: torch.Tensor) -> int:
    """The size of a tensor, or of this rank's shard of it."""
    local = getattr(tensor, "_local_tensor", tensor)
    return int(local.numel() * local.element_size())


def node_id(node: Any) -> int:
    return int(node._sequence_nr())


def caches_disabled() -> bool:
    return bool(inductor_config.force_disable_caches)


def inductor_settings() -> str:
    settings = inductor_config.get_config_copy()
    return repr({key: value for key, value in settings.items() if not callable(value)})


def is_whole_call(graph: GraphModule, caller: FrameType | None) -> bool:
    """Whether Dynamo traced all that `caller` called into `graph`, with no code run beside it."""
    if caller is None or getattr(
        getattr(graph, "compile_subgraph_reason", None), "graph_break", True
    ):
        return False
    files, frame = [], inspect.currentframe()
    while frame is not None and frame is not caller:
        files.append(Path(frame.f_code.co_filename))
        frame = frame.f_back
    names = [file.name for file in files]
    if "convert_frame.py" not in names:
        return False
    outer = files[len(names) - names[::-1].index("convert_frame.py") :]
    return all(file.is_relative_to(Path(torch.__file__).parent) for file in outer)


def recompile_unless(holds: Callable[[], bool], reason: str) -> None:
    """Guards the frame that Dynamo is compiling."""

    def create(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [reason], None)

    if TracingContext.try_get() is not None:
        install_guard(Guard(GlobalStateSource(), create))


def shape_env(graph: GraphModule) -> Any:
    values = (node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder"))
    modes = (value.fake_mode for value in values if hasattr(value, "fake_mode"))
    return next((mode.shape_env for mode in modes), None)


def guard_range(env: Any, name: str, low: int, high: int) -> None:
    symbol = next(symbol for symbol in env.var_to_range if symbol.name == name)
    env.evaluate_expr(sympy.Le(symbol, high))
    env.evaluate_expr(sympy.Ge(symbol, low))


def declared_symbols(env: Any) -> set[str]:
    """The sizes whose range the user fixed with `mark_dynamic`, and which no guard may narrow."""
    found = set()
    for tracked in env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for side, constraint in zip(getattr(tracked.fake, "shape", ()), constraints, strict=False):
            if isinstance(constraint, StrictMinMaxConstraint) and isinstance(side, torch.SymInt):
                found.add(str(side.node.expr))
    return found


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def mark_planned(node: Any) -> None:
    """Marks all the autograd nodes that the same compiled graph makes."""
    node._forward_cls.tightfit_planned = True


def is_planned(node: Any) -> bool:
    return hasattr(getattr(node, "_forward_cls", None), "tightfit_planned")


def next_node_id() -> int:
    return int(torch._C._autograd._get_sequence_nr())


def compiled_node(outputs: Iterable[Any], first_id: int) -> Any:
    """The autograd node of the call that gave `outputs`, which may be views of its results."""
    pending = [getattr(output, "grad_fn", None) for output in outputs]
    for node in pending:
        if node is not None and not hasattr(node, "variable") and node_id(node) >= first_id:
            if hasattr(getattr(node, "_forward_cls", None), "_aot_id"):
                return node
            pending += [parent for parent, _ in node.next_functions]
    return None


def optional_tangents(graph: GraphModule) -> list[int]:
    """Where a backward takes its incoming gradients, if they are several plain tensors."""
    described = [node.meta.get("desc") for node in graph.graph.find_nodes(op="placeholder")]
    plain = [i for i, what in enumerate(described) if isinstance(what, TangentAOTInput)]
    has_subclass = any(isinstance(what, SubclassGetAttrAOTInput) for what in described)
    return plain if len(plain) > 1 and not has_subclass else []


def compile_context() -> Callable[[], AbstractContextManager[None]]:
    """A way back into the current compilation, for a graph that is compiled when first needed."""
    traced, compiling = TracingContext.try_get(), CompileContext.try_get()

    @contextmanager
    def resume() -> Iterator[None]:
        with (
            torch._guards.tracing(traced),
            torch._guards.compile_context(compiling),
            torch._C._DisableAutocast(),
            get_metrics_context(),
        ):
            yield

    return resume


def has_symbols(values: Iterable[Any]) -> bool:
    return any(isinstance(value, torch.SymInt) for value in values)


def as_boxed(run: Any) -> Any:
    run._boxed_call = True
    return run


def saved_tensors(node: Any) -> Iterator[torch.Tensor]:
    """What an autograd node holds, read without running any unpack hook."""
    for field in _saved_fields(type(node)):  # type: ignore[arg-type]
        try:
            entries = getattr(node, field)
        except RuntimeError:  # Its backward has already run.
            continue
        for saved in entries if isinstance(entries, Iterable) else [entries]:
            if saved is not None and isinstance(saved.data, torch.Tensor):
                yield saved.data


@functools.cache
def _saved_fields(kind: type) -> list[str]:
    return [field for field in dir(kind) if field.startswith("_raw_saved_")]


def incoming_bytes(node: Any) -> int:
    """The size of the gradients that an autograd node receives."""
    shapes = (meta for meta in node._input_metadata if not meta.is_nested_tensor)
    return sum(torch.Size(meta.shape).numel() * meta.dtype.itemsize for meta in shapes)


def backward_bodies(graph: GraphModule) -> Iterator[GraphModule]:
    """The traced backwards of the `autograd.Function`s in a graph from Dynamo."""
    for module in graph.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if getattr(node.target, "__name__", "") == "autograd_function_apply":
                yield getattr(module, node.args[1].target)


def was_written(fake: torch.Tensor) -> bool:
    return bool(fake._version)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def compile_in_place(module: torch.nn.Module, wrap: Callable[[Any], Any]) -> None:
    module._compiled_call_impl = wrap(module._call_impl)


def is_compiling() -> bool:
    """Whether Dynamo is compiling a frame on this thread, as when DDP tries a bucket on fakes."""
    return CompileContext.try_get() is not None


def real_tensors() -> AbstractContextManager[object]:
    return unset_fake_temporarily()


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Runs ops on real tensors as plain eager code would, in the middle of a compilation."""
    with _disable_current_modes(), no_python_dispatcher(), torch._C._DisableAutocast():
        yield


def allocator_settings() -> dict[str, Any]:
    """Those of torch's own CUDA allocator. Empty if another is in use."""
    if torch.cuda.get_allocator_backend() != "native":
        return {}
    settings: dict[str, Any] = torch.cuda.memory._snapshot()["allocator_settings"]
    return settings


def set_allocator_settings(text: str) -> None:
    torch._C._accelerator_setAllocatorSettings(text)


def on_replication(module: torch.nn.Module, call: Callable[[], None]) -> None:
    """Has `nn.DataParallel` make that call where it would copy the module to another card."""
    vars(module)["_replicate_for_data_parallel"] = call


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def process_group(name: Any) -> Any:
    return torch._C._distributed_c10d._resolve_process_group(name)


def cheapest_device(group: Any) -> str:
    """The CPU if the group can use it, since reading a result there stalls no accelerator."""
    return str(torch.distributed.distributed_c10d._get_object_coll_device(group))


def running_ddp() -> torch.nn.Module | None:
    running: torch.nn.Module | None = DistributedDataParallel._get_active_ddp_module()
    return running


@dataclass(frozen=True)
class FsdpGroup:
    """The parameters that `fully_shard` gathers together."""

    pairs: list[tuple[torch.Tensor, torch.Tensor]]
    """Each one as gathered and as sharded. Empty before the first gather."""
    bytes: int
    reshards: bool
    root: int
    """The same for all the groups of one model."""


def fsdp_groups() -> list[FsdpGroup]:
    registry = sys.modules.get("torch.distributed._composable_state")
    states = {ref() for ref in registry._module_state_mapping.values()} if registry else ()
    found = []
    for state in states:
        # Before 2.12 a module has one group.
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in filter(None, groups or [getattr(state, "_fsdp_param_group", None)]):
            gathered = [each for each in group.fsdp_params if hasattr(each, "_unsharded_param")]
            pairs = [(each._unsharded_param, each.sharded_param) for each in gathered]
            size = sum(
                each._orig_size.numel() * (each.param_dtype or each.orig_dtype).itemsize
                for each in group.fsdp_params
            )
            found.append(FsdpGroup(pairs, size, group._reshard_after_forward, id(group.comm_ctx)))
    return found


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
