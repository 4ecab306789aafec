"""Every private torch name that this package uses is here, or with its engine beside this."""

import copy
import operator
import sys
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dispatch.python import no_python_dispatcher
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.multiprocessing.reductions import StorageWeakRef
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
from torch.utils._pytree import SUPPORTED_NODES, tree_leaves

from tightfit_step._torch.ddp import is_distributed

__all__ = ["FakeTensor", "is_fake", "tree_leaves"]


_Call = TypeVar("_Call", bound=Callable[..., Any])
_TWIN = "_tightfit_twin"
_SAVED_FIELDS = weakref.WeakKeyDictionary[type, list[str]]()
"""By the class of an autograd node. That of a compiled graph's node holds the whole backend."""
ENGINE = torch.autograd, "_engine_run_backward"
"""The function through which every `backward()` and `autograd.grad` goes."""
SHARING = torch.UntypedStorage, "_share_cuda_"
"""The method through which `torch.multiprocessing` hands a CUDA tensor to another process."""
gradient_hooks = operator.attrgetter("_backward_hooks")
"""Returns a leaf's hooks by key, or None. It is called for each parameter in each step."""
hooks_after_storing = operator.attrgetter("_post_accumulate_grad_hooks")
"""Returns the hooks that run once a leaf's gradient is stored, or None."""
SAVED_AS_NOTHING = OrderedDict, ()
"""A `__reduce__` for what hangs on a parameter, which `torch.load` must still be able to read."""


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor, or this rank's shard of it."""
    return getattr(tensor, "_local_tensor", tensor)


def local_bytes(tensor: torch.Tensor) -> int:
    return local(tensor).numel() * local(tensor).element_size()


def dense_parts(nest: object, but: type | None = None) -> list[torch.Tensor]:
    """Returns the tensors that own the memory of those in a nest, `but` those of one type.

    It runs in every step, so it walks the usual containers itself.
    """
    found, pending = [], [nest]
    for value in pending:
        if isinstance(value, torch.Tensor) and type(value) is not but:
            if hasattr(value, "__tensor_flatten__"):
                pending += [getattr(value, name) for name in value.__tensor_flatten__()[0]]
            elif value.layout == torch.strided and torch._C._has_storage(value):
                found.append(value)
        elif isinstance(value, tuple | list):
            pending += value
        elif isinstance(value, dict):
            pending += dict.values(value)
        elif type(value) in SUPPORTED_NODES:
            pending += tree_leaves(value)
    return found


def storages(values: Iterable[object]) -> list[torch.UntypedStorage]:
    return [part.untyped_storage() for part in dense_parts(list(values))]


def has_storage(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and torch._C._has_storage(tensor)


def weak_storage(tensor: torch.Tensor) -> object:
    return StorageWeakRef(tensor.untyped_storage())


def storage_id(tensor: torch.Tensor) -> int:
    """Returns the address of a tensor's storage. Under `vmap` or `grad`, the inner tensor's."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return int(tensor.untyped_storage()._cdata)


def watched_data(listeners: Callable[[], Iterable[Callable[..., None]]], own: Any) -> object:
    """Returns a descriptor to stand in for `own`, torch's `.data`, that tells the listeners."""

    class Data:
        """It compares equal to torch's, by which `__torch_function__` and Dynamo know it."""

        def __get__(self, tensor: torch.Tensor | None, kind: type | None = None) -> Any:
            if tensor is None:
                return own
            alias = own.__get__(tensor)
            with torch._C.DisableTorchFunction():
                for listener in listeners():
                    listener(tensor, alias, False, sys._getframe(1))
            return alias

        def __set__(self, tensor: torch.Tensor, new: Any) -> None:
            for listener in listeners() if isinstance(new, torch.Tensor) else ():
                listener(tensor, new, True, sys._getframe(1))
            own.__set__(tensor, new)

        __delete__ = own.__delete__

        def __eq__(self, other: object) -> bool:
            return other is own or other is self

        def __hash__(self) -> int:
            return hash(own)

    skip_all = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    for method in (Data.__get__, Data.__set__):
        set_code_exec_strategy(method.__code__, skip_all)
    return Data()


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def is_readable(tensor: torch.Tensor) -> bool:
    """True if the tensor has values, and the host may wait for them."""
    if is_fake(tensor) or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def backward_id() -> int:
    return int(torch._C._current_graph_task_id())


def keeps_graph() -> bool:
    """True if the running backward was given `retain_graph`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def is_asked_to_keep(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """True if the arguments that follow the roots in a call of `ENGINE` have `retain_graph`."""
    return bool(args[1] if len(args) > 1 else kwargs.get("keep_graph"))


def returned_inputs(args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Returns, for the same arguments, the tensors whose gradients `autograd.grad` is asked for."""
    asked = () if kwargs.get("accumulate_grad", True) else args[3]
    return [each for each in asked if isinstance(each, torch.Tensor)]


def given_inputs(args: Sequence[Any]) -> list[torch.Tensor]:
    """Returns, for the same arguments, the tensors that were given as `inputs`."""
    return [each for given in args[3:4] for each in given if isinstance(each, torch.Tensor)]


def root_edges(roots: Iterable[Any]) -> list[tuple[Any, int]]:
    """Returns the node and the output at which each root of a backward starts."""
    return [(x.grad_fn if isinstance(x, torch.Tensor) else x.node, x.output_nr) for x in roots]


def saved_tensor_hooks() -> Any:
    """Returns the pack and the unpack hook that are in force, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def packs_saved_tensors() -> bool:
    """True under saved-tensor hooks, as inside a checkpoint, even while a graph is traced."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def running_node() -> Any:
    return torch._C._current_autograd_node()


def untraced(function: _Call) -> _Call:
    disabled: _Call = torch._dynamo.disable(function)
    return disabled


def skipped(function: _Call) -> _Call:
    """Has Dynamo skip the function's own frames, and treat what it calls as usual."""
    torch._dynamo.eval_frame.skip_code(function.__code__)
    return function


def without_autocast() -> AbstractContextManager[None]:
    return torch._C._DisableAutocast()


def node_id(node: Any) -> int:
    return int(node._sequence_nr())


next_node_id = torch._C._autograd._get_sequence_nr
"""Returns the id that this thread's next autograd node will get."""


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def mark_planned(node: Any) -> None:
    """Marks all the autograd nodes that the same compiled graph makes."""
    node._forward_cls.tightfit_planned = True


def is_planned(node: Any) -> bool:
    return hasattr(getattr(node, "_forward_cls", None), "tightfit_planned")


def with_node(compiled: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Any, Any]:
    """Calls a compiled graph, and returns its outputs and its autograd node, or None.

    The outputs may be views of the node's results.
    """
    first_id = torch._C._autograd._get_sequence_nr()
    outputs = compiled(*inputs)
    pending = [getattr(output, "grad_fn", None) for output in outputs]
    for node in pending:
        if node is not None and not hasattr(node, "variable") and node._sequence_nr() >= first_id:
            if hasattr(getattr(node, "_forward_cls", None), "_aot_id"):
                return outputs, node
            pending += [parent for parent, _ in node.next_functions]
    return outputs, None


def saved_tensors(node: Any) -> Iterator[torch.Tensor]:
    """Yields what an autograd node holds, read without running any unpack hook."""
    return (slot.data for slot in saved_slots(node) if isinstance(slot.data, torch.Tensor))


def saved_slots(node: Any) -> Iterator[Any]:
    """Yields a node's `SavedTensor`s. Each has `data`, and `register_hooks` to replace that."""
    for field in _saved_fields(type(node)):
        try:
            entries = getattr(node, field)
        except RuntimeError:  # Its backward has already run.
            continue
        slots = entries if isinstance(entries, Iterable) else [entries]
        yield from (slot for slot in slots if slot is not None)


def _saved_fields(kind: type) -> list[str]:
    if kind not in _SAVED_FIELDS:
        _SAVED_FIELDS[kind] = [field for field in dir(kind) if field.startswith("_raw_saved_")]
    return _SAVED_FIELDS[kind]


def incoming_bytes(node: Any, only: int | None = None) -> int:
    """Returns the size of the gradients that an autograd node receives, or `only` of one."""
    received = node._input_metadata if only is None else node._input_metadata[only : only + 1]
    shapes = (meta for meta in received if not meta.is_nested_tensor)
    shapes = (meta for meta in shapes if meta.dtype.is_floating_point or meta.dtype.is_complex)
    return sum(torch.Size(meta.shape).numel() * meta.dtype.itemsize for meta in shapes)


def is_compiling() -> bool:
    """True if Dynamo is compiling a frame on this thread, as when DDP tries a bucket on fakes."""
    return CompileContext.try_get() is not None


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Runs ops on real tensors as plain eager code would, in the middle of a compilation."""
    with _disable_current_modes(), no_python_dispatcher(), torch._C._DisableAutocast():
        yield


def allocator_settings() -> dict[str, Any]:
    """Returns the settings of torch's own CUDA allocator, or none if another is in use."""
    if torch.cuda.get_allocator_backend() != "native":
        return {}
    settings: dict[str, Any] = torch.cuda.memory._snapshot()["allocator_settings"]
    return settings


def set_allocator_settings(text: str) -> None:
    torch._C._accelerator_setAllocatorSettings(text)


def plain_tensors(nest: object) -> list[torch.Tensor]:
    plain = (torch.Tensor, torch.nn.Parameter, FakeTensor)
    return [x for x in tree_leaves(nest) if type(x) in plain and x.layout == torch.strided]


def is_static(value: object) -> bool:
    """True if Dynamo takes an input for a module's parameter or buffer."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def is_replicated(parameter: torch.Tensor) -> bool:
    """True if other ranks may hold the parameter, and no engine has reduced its gradient."""
    is_one_of_many = is_distributed() and torch.distributed.get_world_size() > 1
    return is_one_of_many and local(parameter) is parameter


@contextmanager
def only_shapes() -> Iterator[None]:
    with outside_tracing(), FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        yield


def twin(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """Returns an optimizer for `groups` with the same state and attributes, but no hooks."""
    made = object.__new__(type(optimizer))
    hooks = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    vars(made).update(vars(optimizer), param_groups=groups, **{key: {} for key in hooks})
    vars(made)[_TWIN] = True
    vars(made).pop("step", None)  # A scheduler's wrapper, which is bound to the optimizer.
    return made


def bare_twin(optimizer: Optimizer, groups: list[dict[str, Any]], state: Any) -> Optimizer:
    """Returns an optimizer of the same class and settings, which reaches nothing real."""
    made = object.__new__(type(optimizer))
    vars(made).update({k: copy.deepcopy(v) for k, v in vars(optimizer).items() if _is_setting(v)})
    vars(made).update(defaults=copy.copy(optimizer.defaults), state=state)
    return twin(made, groups)


def _is_setting(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_setting, value.items()))
    if isinstance(value, tuple | list | set):
        return all(map(_is_setting, value))
    return isinstance(value, int | float | str | torch.dtype | torch.device | None)


def step_unhooked(optimizer: Optimizer) -> None:
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)


def note_stepped(optimizer: Optimizer) -> None:
    """Marks the optimizer as stepped, so that a scheduler does not warn of being stepped first."""
    vars(optimizer)["_opt_called"] = True


def chosen_form(group: dict[str, Any], parameters: list[torch.Tensor]) -> dict[str, bool]:
    """Returns the `foreach` setting that torch would choose, if the group leaves that open."""
    if group.get("foreach", False) is not None or group.get("fused") is not None:
        return {}
    return {"foreach": _default_to_fused_or_foreach(parameters, False)[1]}


class _Keywords(dict[str, Any]):
    """The keywords of one call of `step()`, which are freed with its frame."""


def around_updates(
    before: Callable[[Optimizer, bool], Sequence[Callable[[], object]]],
    after: Callable[[Optimizer], None],
) -> Callable[[], object]:
    """Calls the two around each `step()` of any optimizer in the process. Returns the undo.

    `before` is told if there is a closure. The functions that it returns are called once the frame
    of `step()` is gone, which is the only sign of an update that has raised.
    """

    def starting(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        if _TWIN in vars(optimizer) or not (at_end := before(optimizer, has_closure)):
            return None
        keywords = _Keywords(kwargs)
        for call in at_end:
            weakref.finalize(keywords, call).atexit = False
        return args, keywords

    def ending(optimizer: Optimizer, *_: object) -> None:
        if _TWIN not in vars(optimizer):
            after(optimizer)

    undo = ExitStack()
    undo.enter_context(register_optimizer_step_pre_hook(untraced(starting)))
    undo.enter_context(register_optimizer_step_post_hook(untraced(ending)))
    return undo.close


def after_backward(call: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(call)


def silence_global_hooks() -> Callable[[], None]:
    """Stops the warning that a compiled module gives if there are global hooks. Returns an undo."""
    warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global")
    filters: Any = warnings.filters
    ours = filters[0]
    return lambda: filters.remove(ours) if ours in filters else None


def modes() -> int:
    return int(torch._C._len_torch_dispatch_stack())


class Watching(TorchDispatchMode):
    """A dispatch mode that sees each op of this thread and its result. Dynamo ignores it."""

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
        """Leaves the mode. Returns False if it is not the innermost one, and so must stay."""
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
    """True if oneDNN sums it in a float32 copy, as where AVX-512 has no bfloat16 instructions."""
    is_emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return product.dtype == torch.bfloat16 and product.device.type == "cpu" and is_emulated
