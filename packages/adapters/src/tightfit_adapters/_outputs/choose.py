"""Chooses how a model's call is compiled, by what its result is to hold."""

import functools
from collections.abc import Callable
from typing import Any

from tightfit_adapters._outputs.named import Fields, check_fields, returning_only
from tightfit_adapters._outputs.unread import deferring_unread
from tightfit_adapters._transformers import is_generating, is_pretrained

_Call = Callable[..., Any]


def with_fewer_outputs(
    call: _Call,
    model: object,
    compile_call: Callable[[_Call], _Call],
    outputs: Fields | None,
    is_budgeted: bool,
) -> _Call | None:
    """Returns `call` compiled so that training need not make all of its result.

    Those are the named `outputs`, or the fields of a pretrained model's result that are read. For
    any other call it returns None.
    """
    if outputs is None and not is_pretrained(model):
        return None
    if outputs is not None:
        check_fields(outputs)
    step = compile_call(call)
    if is_budgeted and is_pretrained(model):
        step = deferring_unread(step, call, model, compile_call, in_training=outputs is None)
    if outputs is not None:
        step = returning_only(outputs, step, call, model, compile_call)

    @functools.wraps(step)
    def unless_generating(*args: Any, **kwargs: Any) -> Any:
        # A growing cache would be compiled several times, and no plan lowers its memory.
        return (call if is_generating(kwargs) else step)(*args, **kwargs)

    return unless_generating
