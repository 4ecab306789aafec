"""What the runtime must know about an operator, read from its schema and tags."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tightfit_graphtree import _torch
from tightfit_graphtree._torch import Op

Launch = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]

_COLLECTIVE = {"c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem"}
_HOST_CONTROL_FLOW = {"cond", "switch", "while_loop", "while_loop_stack_output"}
_HOST_EFFECTS = {"with_effects", "print", "_print"}
_RESIZING = {"resize_", "resize_as_", "set_", "resize_storage_bytes_", "_resize_output_"}
_HOST_READS = {"item", "is_nonzero", "equal", "allclose", "_linalg_check_errors"}
_UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
_EFFICIENT_ATTENTION = {"_scaled_dot_product_efficient_attention", "_efficient_attention_forward"}
_OPTIONS = {"dtype", "layout", "device", "pin_memory"}


def name(op: Op) -> str:
    return _torch.qualified_name(op).rpartition("::")[2].partition(".")[0]


def is_collective(op: Op) -> bool:
    return op.namespace in _COLLECTIVE


def is_uninitialised(op: Op) -> bool:
    return op.namespace == "aten" and name(op) in _UNINITIALISED


def may_draw(op: Op) -> bool:
    return op.namespace != "aten" or torch.Tag.nondeterministic_seeded in _tags(op)


def changes_metadata(op: Op) -> bool:
    return torch.Tag.inplace_view in _tags(op)


@functools.cache
def launches_nothing(op: Op) -> bool:
    """True if `op` touches no tensor's data, so that it may run during a capture."""
    if op.namespace == "profiler" or changes_metadata(op) or name(op) == "_unsafe_view":
        return True
    # A composite such as `reshape` is declared a view, and may copy.
    return (
        getattr(op, "is_view", False)
        and op.namespace == "aten"
        and name(op) != "lift_fresh"
        and not _torch.has_kernel(op, "CompositeImplicitAutograd")
    )


def objection(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """Returns why this call cannot be recorded and replayed, or None if it can."""
    tags = _tags(op)
    if torch.Tag.data_dependent_output in tags or name(op) in _HOST_READS | _HOST_CONTROL_FLOW:
        return f"{op} makes the host wait for a tensor's value"
    if torch.Tag.dynamic_output_shape in tags and _sized_by_data(op, args, kwargs):
        return f"{op} makes the host wait for the size of its result"
    if is_collective(op):
        return f"{op} is a collective"
    if name(op) in _HOST_EFFECTS:
        return f"{op} has an effect on the host"
    if name(op) in _RESIZING:
        return f"{op} replaces a tensor's memory"
    if torch.Tag.cudagraph_unsafe in tags:
        return f"{op} is tagged cudagraph_unsafe"
    return None


def _sized_by_data(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if name(op) == "index":
        return any(index.dtype in (torch.bool, torch.uint8) for index in _torch.tensors_in(args[1]))
    return kwargs.get("output_size") is None


def written(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Returns the arguments whose data `op` may overwrite."""
    schema = _torch.schema(op)
    if schema is None:
        return _torch.tensors_in((args, kwargs)) if "mutation" in name(op) else []
    given = _by_name(op, args, kwargs)
    names = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    if "batch_norm" in name(op) and given.get("training"):  # some schemas leave these writes out
        names += ["running_mean", "running_var"]
    return _torch.tensors_in([given.get(each) for each in names])


def run(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls `op`, with results that are the same inside a capture and outside one."""
    if op is torch.ops.aten.lift_fresh.default:
        return args[0].clone()  # a replay needs the literal again, even if the result is written to
    result = op(*args, **kwargs)
    if name(op) in _EFFICIENT_ATTENTION and not _by_name(op, args, kwargs).get("dropout_p"):
        # Its unused seed and offset are CPU tensors, except during a capture.
        device = args[0].device
        return _torch.map_tensors(
            lambda t: t if t.device == device else torch.zeros_like(t, device=device), result
        )
    return result


def into(
    op: Op, args: Sequence[Any], kwargs: dict[str, Any], targets: Sequence[torch.Tensor]
) -> Launch | None:
    """Returns a call that writes the results of `op` straight into `targets`, if torch has one."""
    if _is_copy(op):
        return torch.ops.aten.copy_.default, (targets[0], args[0]), {}
    found = _out_variant(op)
    if found is None or len(found[1]) != len(targets):
        return None
    variant, outs, dropped = found
    kept = {key: value for key, value in kwargs.items() if key not in dropped}
    return variant, args, kept | dict(zip(outs, targets, strict=True))


def has_destination(op: Op) -> bool:
    return _is_copy(op) or _out_variant(op) is not None


def allocates(op: Op) -> bool:
    """True if a recording must let `op` allocate its results, and then copy them to the arena."""
    return not (launches_nothing(op) or is_uninitialised(op) or has_destination(op))


def _is_copy(op: Op) -> bool:
    return op.namespace == "aten" and name(op) in ("clone", "_to_copy", "lift_fresh_copy")


@functools.cache
def _out_variant(op: Op) -> tuple[Op, list[str], set[str]] | None:
    """Returns the `out=` overload, but only if it shares `op`'s kernel and so behaves the same."""
    schema = _torch.schema(op)
    if schema is None or op.namespace != "aten" or schema.is_mutable:
        return None
    is_factory = name(op) in ("full", "zeros", "ones")
    is_structured = _torch.has_kernel(op, "CompositeExplicitAutogradNonFunctional")
    if not (is_factory or is_structured or torch.Tag.pointwise in _tags(op)):
        return None
    dropped = _OPTIONS if is_factory else set()
    wanted = [(a.name, str(a.type)) for a in schema.arguments if a.name not in dropped]
    packet = getattr(torch.ops.aten, name(op))
    for overload in packet.overloads():
        variant = getattr(packet, overload)
        theirs = _torch.schema(variant)
        if theirs is None or torch.Tag.generated in _tags(variant):
            continue
        outs = [a.name for a in theirs.arguments if a.is_out]
        if outs and wanted == [(a.name, str(a.type)) for a in theirs.arguments if not a.is_out]:
            return variant, outs, dropped
    return None


def _tags(op: Op) -> Sequence[torch.Tag]:
    return getattr(op, "tags", ())


def _by_name(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    schema = _torch.schema(op)
    names = [a.name for a in schema.arguments] if schema else []
    return dict(zip(names, args, strict=False)) | kwargs
