"""Steers how Dynamo treats a frame: its settings, its graph breaks and its symbolic sizes."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import pairwise, takewhile
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame, utils
from torch._dynamo.exc import Unsupported, UserError
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.variables import ConstDictVariable, DeletedVariable
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch.fx import GraphModule

Settings = Callable[[CodeType, Callable[[], str]], AbstractContextManager[bool]]
"""Takes a frame's code, and a function that tells why its earlier graphs, if any, did not serve.

Its context yields False to have the frame run uncompiled.
"""

_SKIP_ALL = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
_MISSING = object()
_DISABLED = torch._dynamo.disable(lambda: None).__code__


class GraphBreakError(Exception):
    """A function that had to be one graph is not. None of it has run."""

    def __init__(self, why: str, is_limit: bool = False) -> None:
        super().__init__(why)
        self.is_limit = is_limit


def compiling_under(compiled: Any, settings: Settings) -> Any:
    """Has a result of `torch.compile` apply those settings whenever it compiles a frame.

    Applied around each call instead, they would cost more than all the other checks together.
    An autograd function that Dynamo could not trace runs as written, where its memory is measured.
    """
    if isinstance(compiled, torch._dynamo.OptimizedModule):
        callback: Any = compiled.dynamo_ctx.callback
    else:  # With Dynamo disabled it is the user's own function.
        is_wrapper = hasattr(compiled, "get_compiler_config")
        callback = inspect.getclosurevars(compiled).nonlocals["callback"] if is_wrapper else None
    if callback is not None:
        callback.__class__, callback.tightfit_settings = _WithSettings, settings
    return compiled


class _WithSettings(convert_frame.CatchErrorsWrapper):
    """What Dynamo calls for each frame that it might compile."""

    tightfit_settings: Settings

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(next(iter(frame.f_locals.values()), None), torch._C._FunctionBase):
            return ConvertFrameReturn(_SKIP_ALL, apply_to_code=False)
        code, known = frame.f_code, len(utils.guard_failures.get(frame.f_code, ()))
        with self.tightfit_settings(code, partial(_first_reason, code, known)) as may_compile:
            if may_compile:
                return super().__call__(frame, *args, **kwargs)
        return ConvertFrameReturn(_SKIP_ALL, apply_to_code=False)


@contextmanager
def without_graph_breaks(is_wanted: bool) -> Iterator[None]:
    """Has a graph break raise `GraphBreakError`.

    `fullgraph=True` would do so too, but would also trace sizes that the data decides.
    """
    if not is_wanted:
        yield
        return
    earlier = utils._get_error_on_graph_break()
    utils._set_error_on_graph_break(True)
    try:
        yield
    except (Unsupported, UserError) as error:
        stack = getattr(error, "real_stack", None) or []
        place = "".join(f" ({Path(x.filename).name}:{x.lineno})" for x in stack[-1:])
        raise GraphBreakError(f"{str(error).strip().splitlines()[0][:200]}{place}") from None
    finally:
        utils._set_error_on_graph_break(earlier)


@contextmanager
def for_a_link(varying: Sequence[str], untraced: type) -> Iterator[None]:
    """Makes sizes in the `varying` arguments symbolic, and keeps a subclass out of the graph.

    A link is not cut at DDP's buckets, since its gradients reach DDP as soon as its backward ends.
    """
    sources = [torch.compiler.config.dynamic_sources, *(rf"L\['{name}'\]" for name in varying)]
    subclasses = {untraced, *dynamo_config.nontraceable_tensor_subclasses}
    with (
        torch.compiler.config.patch(dynamic_sources=",".join(filter(None, sources))),  # type: ignore[attr-defined]
        dynamo_config.patch(nontraceable_tensor_subclasses=subclasses, optimize_ddp=False),
    ):
        yield


def is_disabled_by_a_caller(caller: FrameType) -> bool:
    """True inside a `torch.compiler.disable` of the user's that began after `caller` did."""
    frames = takewhile(lambda x: x is not caller, (x for x, _ in traceback.walk_stack(None)))
    return any(
        outer.f_code is _DISABLED
        and not str(inner.f_globals.get("__name__")).startswith("tightfit")
        for inner, outer in pairwise(frames)
    )


def frame_code(function: Any) -> CodeType | None:
    """Returns the code of the frame that a call begins in, unless Dynamo would skip that."""
    code = getattr(function, "__code__", None)
    return None if code is None or _is_torchs(code) else code


def in_a_frame(call: Callable[..., Any], code: CodeType | None) -> FunctionType:
    """Returns the call inside a frame that Dynamo traces. With no `code`, it gets a new one."""

    def whole_step(*args: Any, **kwargs: Any) -> Any:
        torch.Tensor  # noqa: B018 (Dynamo skips a frame that has no tensor and names no torch.)
        return call(*args, **kwargs)

    own = code or whole_step.__code__.replace(co_name=f"whole_step_{id(call):x}")
    return FunctionType(own, globals(), closure=whole_step.__closure__)


def changes_python_objects() -> bool:
    """True if the frame that is being compiled leaves an object changed that existed before it."""
    effects = InstructionTranslator.current_tx().output.side_effects
    for variable in effects._get_modified_vars():
        if isinstance(variable.mutation_type, ValueMutationExisting) and not _is_restored(variable):
            return True
        if isinstance(variable.mutation_type, AttributeMutationExisting):
            owner, stored = getattr(variable, "value", None), effects.store_attr_mutations
            if not all(_is_same(owner, *pair) for pair in stored.get(variable, {}).items()):
                return True
    return False


def _is_restored(variable: Any) -> bool:
    """True for a dictionary that ends with the items that it began with."""
    if not isinstance(variable, ConstDictVariable):
        return False
    return len(variable.items) == len(variable.original_items) and not variable.has_new_items()


def _is_same(owner: object, name: str, new: Any) -> bool:
    old = inspect.getattr_static(owner, name, _MISSING)
    if isinstance(new, DeletedVariable):
        return old is _MISSING
    is_plain = isinstance(old, bool | int | float | str | None) and new.is_python_constant()
    return bool(is_plain and old == new.as_python_constant())


def is_whole_call(graph: GraphModule, caller: FrameType) -> bool:
    """True if Dynamo traced into `graph` all that `caller` called, with no code run beside it."""
    if getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", True):
        return False
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    codes = [frame.f_code for frame in takewhile(lambda frame: frame is not caller, frames)]
    entries = [i for i, code in enumerate(codes) if code is _WithSettings.__call__.__code__]
    return bool(entries) and all(map(_only_passes_on, codes[entries[-1] + 1 :]))


def _only_passes_on(code: CodeType) -> bool:
    """True for torch's wrappers. Its layers, such as `Sequential`, may go on to call more."""
    layers = Path(torch.__file__).parent / "nn" / "modules"
    is_layer = code.co_name == "forward" and Path(code.co_filename).is_relative_to(layers)
    return _is_torchs(code) and not is_layer


def _is_torchs(code: CodeType) -> bool:
    return Path(code.co_filename).is_relative_to(Path(torch.__file__).parent)


def _first_reason(code: Any, start: int) -> str:
    """Returns the first guard that failed since `start`, without Dynamo's numbers and hints."""
    failures = utils.guard_failures.get(code, [])[start:]
    reasons = (str(each).partition(": ")[2] for each in failures)
    found = (x for x in reasons if "BACKEND_MATCH" not in x and "check_backend" not in x)
    return re.split(r"\s+#|\n|; ", next(found, ""))[0][:200]
