"""Every private torch name that this package uses."""

import copy
import functools
import inspect
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, TypeVar

import sympy
import torch
from torch._dispatch.python import no_python_dispatcher
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    _default_to_fused_or_foreach,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves

__all__ = ["FakeTensor", "is_fake", "tree_leaves"]


_Call = TypeVar("_Call", bound=Callable[..., Any])
_TWIN = "_tightfit_twin"
ENGINE = torch.autograd, "_engine_run_backward"
"""The function through which every `backward()` and `autograd.grad` goes."""
SAVED_AS_NOTHING = OrderedDict, ()
"""A `__reduce__` for what hangs on a parameter, which `torch.load` must still be able to read."""


def local(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor, or this rank's shard of it."""
    return getattr(tensor, "_local_tensor", tensor)


def local_bytes(tensor: torch.Tensor) -> int:
    return local(tensor).numel() * local(tensor).element_size()


def dense_parts(values: Iterable[object]) -> Iterator[torch.Tensor]:
    """The tensors that own the memory of those among `values`."""
    for value in values:
        if not isinstance(value, torch.Tensor):
            continue
        if hasattr(value, "__tensor_flatten__"):
            yield from dense_parts(getattr(value, name) for name in value.__tensor_flatten__()[0])
        elif value.layout == torch.strided and torch._C._has_storage(value):
            yield value


def storages(values: Iterable[object]) -> list[torch.UntypedStorage]:
    return [part.untyped_storage() for part in dense_parts(values)]


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether it has values, and the host may wait for them."""
    if is_fake(tensor) or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def backward_id() -> int:
    return int(torch._C._current_graph_task_id())


def running_node() -> Any:
    return torch._C._current_autograd_node()


def untraced(function: _Call) -> _Call:
    disabled: _Call = torch._dynamo.disable(function)
    return disabled


def skipped(function: _Call) -> _Call:
    """Dynamo compiles none of its frames, and treats what it calls as usual."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def without_autocast() -> AbstractContextManager[None]:
    return torch._C._DisableAutocast()


def node_id(node: Any) -> int:
    return int(node._sequence_nr())


def is_whole_call(graph: GraphModule, caller: FrameType | None) -> bool:
    """Whether Dynamo traced all that `caller` called into `graph`, with no code run beside it."""
    if caller is None or getattr(
        getattr(graph, "compile_subgraph_reason", None), "graph_break", True
    ):
        return False
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    codes = [frame.f_code for frame in takewhile(lambda frame: frame is not caller, frames)]
    dynamos = [i for i, code in enumerate(codes) if "CatchErrorsWrapper." in code.co_qualname]
    outer = codes[max(dynamos, default=0) + 1 :]
    return bool(dynamos) and all(map(_only_passes_on, outer))


def _only_passes_on(code: CodeType) -> bool:
    """Torch's wrappers do. Its layers, such as `Sequential`, may go on to call more."""
    file, root = Path(code.co_filename), Path(torch.__file__).parent
    is_layer = code.co_name == "forward" and file.is_relative_to(root / "nn" / "modules")
    return file.is_relative_to(root) and not is_layer


def shape_env(graph: GraphModule) -> Any:
    """Its inputs may be only sizes, or none at all."""
    values = (node.meta.get("val") for node in graph.graph.nodes)
    modes = (value.fake_mode for value in values if hasattr(value, "fake_mode"))
    return next((mode.shape_env for mode in modes), None)


def guard_range(env: Any, name: str, low: int, high: int) -> None:
    symbol = next(symbol for symbol in env.var_to_range if symbol.name == name)
    env.evaluate_expr(sympy.Le(symbol, high))
    env.evaluate_expr(sympy.Ge(symbol, low))


def declared_symbols(env: Any) -> set[str]:
    """The sizes whose range the user fixed with `mark_dynamic`, and which no guard may narrow."""
    found: set[str] = vars(env).setdefault("tightfit_declared", set())  # Dynamo forgets them.
    for tracked in env.tracked_fakes or ():
        constraints = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for side, constraint in zip(getattr(tracked.fake, "shape", ()), constraints, strict=False):
            if isinstance(constraint, StrictMinMaxConstraint) and isinstance(side, torch.SymInt):
                found.add(str(side.node.expr))
    return found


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


def with_node(compiled: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Any, Any]:
    """The outputs of a compiled graph's call, and its autograd node or None."""
    first_id = next_node_id()
    outputs = compiled(*inputs)
    return outputs, compiled_node(outputs, first_id)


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
    shapes = (meta for meta in shapes if meta.dtype.is_floating_point or meta.dtype.is_complex)
    return sum(torch.Size(meta.shape).numel() * meta.dtype.itemsize for meta in shapes)


def is_compiling() -> bool:
    """Whether Dynamo is compiling a frame on this thread, as when DDP tries a bucket on fakes."""
    return CompileContext.try_get() is not None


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


def before_sharing_cuda_storage(prepare: Callable[[Any], None]) -> None:
    """`torch.multiprocessing` hands every CUDA tensor to another process through this method."""
    share: Any = torch.UntypedStorage._share_cuda_

    def prepared(storage: Any) -> Any:
        prepare(storage)
        return share(storage)

    torch.UntypedStorage._share_cuda_ = prepared  # type: ignore[method-assign]


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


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


def plain_tensors(nest: object) -> list[torch.Tensor]:
    plain = (torch.Tensor, torch.nn.Parameter, FakeTensor)
    return [x for x in tree_leaves(nest) if type(x) in plain and x.layout == torch.strided]


def gradient_hooks(leaf: torch.Tensor) -> dict[int, Any]:
    return leaf._backward_hooks or {}


def with_gradient_hooks(values: Sequence[Any], positions: Iterable[int]) -> list[torch.Tensor]:
    return [values[i] for i in positions if values[i]._backward_hooks]


def has_hooks_after_storing(leaf: torch.Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def is_static(value: object) -> bool:
    """Whether Dynamo takes an input for a module's parameter or buffer."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def is_replicated(parameter: torch.Tensor) -> bool:
    """Whether other ranks may hold the same parameter, with no engine that has reduced its grad."""
    is_one_of_many = is_distributed() and torch.distributed.get_world_size() > 1
    return is_one_of_many and local(parameter) is parameter


@contextmanager
def only_shapes() -> Iterator[None]:
    with outside_tracing(), FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        yield


def twin(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """It shares the optimizer's state and attributes, and has none of its hooks."""
    made = object.__new__(type(optimizer))
    hooks = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    vars(made).update(vars(optimizer), param_groups=groups, **{key: {} for key in hooks})
    vars(made)[_TWIN] = True
    vars(made).pop("step", None)  # A scheduler's wrapper, which is bound to the optimizer.
    return made


def bare_twin(optimizer: Optimizer, groups: list[dict[str, Any]], state: Any) -> Optimizer:
    """It has only the optimizer's class and defaults, so it cannot reach anything real."""
    made = object.__new__(type(optimizer))
    vars(made).update(defaults=copy.copy(optimizer.defaults), state=state)
    return twin(made, groups)


def step_unhooked(optimizer: Optimizer) -> None:
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def note_stepped(optimizer: Optimizer) -> None:
    """Or a scheduler would warn that it is stepped first."""
    vars(optimizer)["_opt_called"] = True


def chosen_form(group: dict[str, Any], parameters: list[torch.Tensor]) -> dict[str, bool]:
    """What torch would choose for these parameters, if the group leaves that to it."""
    if group.get("foreach", False) is not None or group.get("fused") is not None:
        return {}
    return {"foreach": _default_to_fused_or_foreach(parameters, False)[1]}


def around_updates(before: Callable[[Optimizer], None], after: Callable[[Optimizer], None]) -> None:
    """For each `step()` of any optimizer in the process."""

    def hook(call: Callable[[Optimizer], None]) -> Callable[..., None]:
        return untraced(lambda each, *_: None if _TWIN in vars(each) else call(each))

    register_optimizer_step_pre_hook(hook(before))
    register_optimizer_step_post_hook(hook(after))


def after_backward(call: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(call)


def generator_bytes() -> int:
    with outside_tracing():
        return torch.get_rng_state().numel()


def modes() -> int:
    return int(torch._C._len_torch_dispatch_stack())


class Watching(TorchDispatchMode):
    """Is shown each op of this thread and its result. Dynamo compiles as if it were not there."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def saw(self, op: Any, given: Any, result: Any) -> None:
        raise NotImplementedError

    def start(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)  # `with self` sets flags for all threads.

    def stop(self) -> bool:
        """False if it is not the innermost mode, and so stays."""
        if is_innermost := _get_current_dispatch_mode() is self:
            torch._C._pop_torch_dispatch_stack(None)
        return is_innermost

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.call(func, args, kwargs or {})
        self.saw(func, (args, kwargs), result)
        return result

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        keys = torch._C.DispatchKey
        # Inside a mode torch ignores lazy conjugation, which kernels such as `pinv` use.
        with (
            torch._C._SetExcludeDispatchKeyGuard(keys.Conjugate, False),
            torch._C._SetExcludeDispatchKeyGuard(keys.Negative, False),
        ):
            return op(*args, **kwargs)


def is_summed_in_float32(product: torch.Tensor) -> bool:
    """oneDNN does so, in a copy of each matrix, where AVX-512 has no bfloat16 instructions."""
    is_emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return product.dtype == torch.bfloat16 and product.device.type == "cpu" and is_emulated
