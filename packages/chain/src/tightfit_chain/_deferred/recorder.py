"""Watches the code around the blocks, and records the ops that are better run later.

That code runs as written, once. Two kinds of op give a `Deferred` tensor in place of a result:

- Those that follow a stack's last block or a head's wide product. They run when a value is needed,
  or when the step ends. So the last norm, the head and the loss are one graph, whatever came
  before them, and logits that nothing holds by then are never made whole.
- Those that build a square mask. Each block is handed them, and makes the tiles that it needs.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from tightfit_chain import _torch
from tightfit_chain._deferred import calls
from tightfit_chain._deferred.program import Context, Op, Value, ancestors, call, is_real
from tightfit_chain._deferred.tensor import Deferred, become, resolved
from tightfit_graph import unread
from tightfit_step import release_patches, replace_attribute, uninterrupted

_WITH_EFFECTS = "batch_norm", "batch_norm_legit", "batch_norm_with_update", "renorm_"


class Listener(Protocol):
    def resolve(self, values: Sequence[Value]) -> None:
        """Makes these values."""

    def reading(self, name: str, tensors: Sequence[torch.Tensor]) -> AbstractContextManager[None]:
        """Returns the context in which the op of this name runs on these tensors."""

    def before_write(self, tensor: torch.Tensor) -> None: ...

    def before_backward(self, roots: object) -> None: ...

    def note_effect(self) -> None:
        """Comes before a custom op or another library's function, which may have effects."""

    def before_unknown(self) -> None:
        """Comes before code whose memory nothing foretells, such as an autograd function's."""


class Recorder(TorchFunctionMode):
    """The function mode of one step."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener, self._shapes = listener, _torch.shapes_mode()
        self.state, self._followed = _torch.autograd_state(), WeakIdKeyDictionary()
        self.waiting = weakref.WeakValueDictionary[Value, Deferred]()
        """The deferred tensors that the script still holds."""
        self.expects_head = False
        """True once a block has run. A wide product before that is not taken for a head."""
        self._intercepts, self._widened, self._collectives = False, set[int](), _PatchUser()

    def follows(self, values: object) -> bool:
        return any(x in self._followed for x in _torch.tree_leaves(values) if _torch.is_dense(x))

    def has_widened(self, weights: Iterable[torch.Tensor]) -> bool:
        """True if a wide product of one of these weights has been recorded, as a head's is."""
        return not self._widened.isdisjoint(
            map(_torch.storage_id, filter(_torch.is_dense, weights))
        )

    def readers(self, tensors: Iterable[torch.Tensor]) -> list[Value]:
        """Returns the waiting values that are still to be made from these tensors' memory."""
        if not (waiting := [each for each in self.waiting if not is_real(each)]):
            return []
        storages = set(map(_torch.storage_id, filter(_torch.is_dense, tensors)))

        def reads_them(value: Value) -> bool:
            given = (x.real for x in ancestors([value], is_real) if _torch.is_dense(x.real))
            return not storages.isdisjoint(map(_torch.storage_id, given))

        return list(filter(reads_them, waiting))

    def follow(self, results: object) -> None:
        """Has the ops that read these real tensors recorded."""
        tensors = (x for x in _torch.tree_leaves(results) if _torch.is_dense(x))
        self._followed.update((x, None) for x in tensors if x.dim() > 1 and x.is_floating_point())

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._intercept(False)
        with _torch.without_mode(self):
            try:
                yield
            finally:
                self._intercept(any(value.form.requires_grad for value in self.waiting))

    def __enter__(self) -> "Recorder":
        for group, name in _torch.collective_methods():
            replace_attribute(self._collectives, group, name, _as_a_torch_function)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        self._intercept(False)
        release_patches(self._collectives)
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        return self._call(func, args, kwargs or {})

    @_torch.untraced
    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (name := calls.name_of(func)) in calls.QUERIES:
            return func(*args, **kwargs)
        tensors = list(calls.tensors_in([args, list(kwargs.values())]))
        deferred = [each for each in tensors if isinstance(each, Deferred)]
        written = calls.written_by(func, args, kwargs)
        is_tail = any(not each.value.is_mask for each in deferred)
        is_tail = is_tail or any(each in self._followed for each in tensors)
        is_tail = is_tail or (self.expects_head and calls.widens(name, args))
        is_mask = name in calls.MASK_OPS if deferred else calls.squares(name, tensors)
        if (is_tail or is_mask) and self._can_record(func, args, kwargs, tensors, written):
            with uninterrupted():  # Inside an op on fake tensors, Ctrl-C can abort the process.
                made = self._record(func, args, kwargs, bool(written), is_mask=not is_tail)
            if made is not None:
                return made
        is_inside = self.expects_head and _torch.autograd_state() != self.state
        if is_inside or (is_tail and calls.is_foreign(func)):
            self._listener.before_unknown()
        if calls.is_foreign(func):
            self._listener.note_effect()
        if deferred:
            self._listener.resolve([each.value for each in deferred])
            args, kwargs = resolved((args, kwargs))
        if calls.may_change(func) and (readers := self.readers(tensors)):
            self._listener.resolve(readers)
        with self._listener.reading(name, tensors):
            for tensor in filter(_torch.is_dense, written):
                self._before_write(tensor)
            if func in calls.BACKWARDS:
                self._listener.before_backward(args[0])
            result = func(*args, **kwargs)
        if is_tail:
            self.follow(result)
        return result

    def _before_write(self, tensor: torch.Tensor) -> None:
        if readers := self.readers([tensor]):
            self._listener.resolve(readers)
        self._listener.before_write(tensor)

    def _can_record(
        self,
        func: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        written: list[torch.Tensor],
    ) -> bool:
        if _torch.autograd_state() != self.state or calls.target_of(func) is None:
            return False
        if not all(
            x.value in self.waiting if isinstance(x, Deferred) else _torch.is_dense(x)
            for x in tensors
        ):
            return False
        if written:  # It is recorded as a write to a copy, which no other tensor may look at.
            target = written[0]
            if not (isinstance(target, Deferred) and target is args[0] and "inplace" not in kwargs):
                return False
            if len(self.sharing(target.value)) > 1 or not torch.is_grad_enabled():
                return False
        return calls.are_plain([*args, *kwargs.values()])

    def sharing(self, value: Value) -> list[Value]:
        """Returns the values that the script holds and that will lie in this one's memory."""
        storage = _torch.storage_id(value.form)
        return [each for each in self.waiting if _torch.storage_id(each.form) == storage]

    def _record(
        self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], writes: bool, is_mask: bool
    ) -> Any:
        """Returns the call's deferred result, or None if it must run now after all."""
        target, name, reads = calls.target_of(func), calls.name_of(func), dict[int, Value]()
        assert target is not None
        tensors = {id(x): x for x in calls.tensors_in([args, list(kwargs.values())])}
        context = _context(tensors.values())
        given_now = {key: _safe_from_numpy(tensor) for key, tensor in tensors.items()}
        with _torch.only_in(self._shapes):
            reads = {key: _value_of(tensor) for key, tensor in given_now.items()}
            real = {_torch.storage_id(value.form) for value in reads.values() if is_real(value)}
            if writes:
                old = reads[id(args[0])]
                copy = Op("clone", (old,), {}, [old], context)
                reads[id(args[0])] = Value(old.form.clone(), copy, is_wide=old.is_wide)
            given = _replaced(args, reads), {k: _replaced(x, reads) for k, x in kwargs.items()}
            if name == "expand":
                given = _expanding_by_form(*given[0]), given[1]
            forms = {id(value): value.form for value in reads.values()}
            try:
                with _WithoutEffects(real):
                    result = call(
                        target,
                        _replaced(given[0], forms),
                        {k: _replaced(x, forms) for k, x in given[1].items()},
                    )
            except (
                Exception
            ):  # It needs values or draws numbers. Or it is wrong, as eager will say.
                return None
        results = list(result) if type(result) is tuple else [result]
        if not all(map(_torch.is_dense, results)) or (is_mask and result.requires_grad):
            return None
        same = next((tensors[key] for key, value in reads.items() if value.form is result), None)
        if same is not None and not writes and func is not unread:
            return same
        if any(_torch.storage_id(each) in real for each in results):  # A view costs nothing.
            return None
        op, made = Op(target, *given, list(reads.values()), context), []
        if calls.widens(name, args):
            weights = (x for x in tensors.values() if isinstance(x, torch.nn.Parameter))
            self._widened.update(map(_torch.storage_id, weights))
        wide = max((each.form.numel() for each in op.reads if each.is_wide), default=0)
        for index, form in enumerate(results):
            value = Value(form, op, index if type(result) is tuple else None, is_mask=is_mask)
            value.is_wide = calls.widens(name, args) or 0 < wide < 2 * form.numel()
            made.append(Deferred.of(value, self._listener.resolve))
            if writes:
                if not become(args[0], made[0]):
                    return None
                del self.waiting[made[0].value]
                made = [args[0]]
            self.waiting[value] = made[-1]
        self._intercept(self._intercepts or any(each.requires_grad for each in results))
        return tuple(made) if type(result) is tuple else made[0]

    def _intercept(self, is_wanted: bool) -> None:
        """Has autograd functions resolve their arguments, since no mode sees their `apply`."""
        if is_wanted and not self._intercepts:
            replace_attribute(self, torch.autograd.Function, "apply", _resolving)
        elif self._intercepts and not is_wanted:
            release_patches(self)
        self._intercepts = is_wanted


class _PatchUser:
    """Holds patches apart from the recorder's own, which come and go within a step."""


def _as_a_torch_function(method: Any) -> Any:
    """Returns a process group's method in a form that the recorder sees."""

    def collective(*args: Any, **kwargs: Any) -> Any:
        if has_torch_function(tensors := tuple(calls.tensors_in([args, [*kwargs.values()]]))):
            return handle_torch_function(plain, tensors, *args, **kwargs)
        return plain(*args, **kwargs)

    def plain(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method.__get__(group)(*args, **kwargs)

    plain.__module__ = "torch.distributed.distributed_c10d"
    return collective


def _resolving(original: Any) -> Any:
    def apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = resolved((args, kwargs))
        return original.__get__(None, kind)(*args, **kwargs)

    return classmethod(apply)


def _value_of(tensor: torch.Tensor) -> Value:
    if isinstance(tensor, Deferred):
        return tensor.value
    form = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
    (value := Value(form.requires_grad_(tensor.requires_grad))).settle(tensor)
    return value


def _replaced(nest: Any, by_id: dict[int, Any]) -> Any:
    if isinstance(nest, tuple | list):
        return (list if isinstance(nest, list) else tuple)(_replaced(x, by_id) for x in nest)
    return by_id.get(id(nest), nest)


def _expanding_by_form(value: Value, *sizes: Any) -> tuple[Any, ...]:
    """Returns the arguments of `expand` with -1 for each side that stays, so any length fits."""
    wanted = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    own = [None] * (len(wanted) - value.form.dim()) + list(value.form.shape)
    return value, *(-1 if size == old else size for size, old in zip(wanted, own, strict=False))


def _context(tensors: Any) -> Context:
    kinds = {each.device.type for each in tensors}
    kind = min(kinds - {"cpu"}, default="cpu")
    is_casting = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    autocast = (kind, torch.get_autocast_dtype(kind)) if is_casting else None
    return Context(torch.is_grad_enabled(), autocast)


class _WithoutEffects(_torch.TorchDispatchMode):
    """Raises at an op that draws numbers or writes to `real` memory. It must run in its turn."""

    def __init__(self, real: set[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._real = real

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = map(_torch.storage_id, calls.tensors_in(_torch.written_arguments(func, args)))
        has_effects = func.name().endswith(_WITH_EFFECTS) or not self._real.isdisjoint(written)
        if has_effects or torch.Tag.nondeterministic_seeded in func.tags:
            raise NotImplementedError(func)
        return func(*args, **kwargs or {})


def _safe_from_numpy(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy of data that may share an array's memory, whose writes nothing would see."""
    is_data = not (isinstance(tensor, Deferred | torch.nn.Parameter) or tensor.requires_grad)
    is_shared = is_data and tensor.is_cpu and not tensor.untyped_storage().resizable()
    return tensor.clone() if is_shared else tensor
