"""Orders the making of deferred values, so that the script sees each as eager would have made it.

A compiled graph is one node to autograd. If it returned a tensor and also something computed from
that tensor, a hook on the first would see only a part of its gradient. So such values are made in
separate programs, one after the other.
"""

from collections.abc import Collection, Iterator, Sequence

from tightfit_chain import _torch
from tightfit_chain._deferred.program import Value, ancestors, is_real


def stages(targets: Sequence[Value], held: Collection[Value]) -> Iterator[list[Value]]:
    """Yields groups of values. The caller must make each group before it asks for the next.

    Values that the script has `held` are made on the way, unless they are wide or masks. Those are
    made again if the script ever reads them.
    """
    wanted = dict.fromkeys(each for each in targets if not is_real(each))
    for value in list(ancestors(list(wanted), is_real)):
        if value in held and not (is_real(value) or value.is_wide or value.is_mask):
            wanted[value] = None
    for value in list(wanted):  # Views must share the memory of one base.
        storage = _torch.storage_id(value.form)
        if any(x is not value and _torch.storage_id(x.form) == storage for x in (*held, *wanted)):
            shared = (
                x for x in ancestors([value], is_real) if _torch.storage_id(x.form) == storage
            )
            wanted[min(shared, key=lambda each: each.op.number if each.op else -1)] = None
    while left := [each for each in wanted if not is_real(each)]:
        first = [
            x for x in left if not any(y is not x and y in left for y in ancestors([x], is_real))
        ]
        masks = [each for each in first if each.is_mask]
        yield masks or _one_graph(first)


def _one_graph(values: list[Value]) -> list[Value]:
    """Leaves out those that share no trained tensor with the first. Their backward may be apart."""
    sources = {value: _trained_sources(value) for value in values}
    joined = next(filter(None, sources.values()), set()).copy()
    while more := [own for own in sources.values() if own & joined and own - joined]:
        joined.update(*more)
    return [value for value, own in sources.items() if own <= joined]


def _trained_sources(value: Value) -> set[int]:
    found = ancestors([value], lambda each: is_real(each) or not each.form.requires_grad)
    return {id(each.real) for each in found if is_real(each) and each.form.requires_grad}
