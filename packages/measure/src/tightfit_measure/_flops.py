"""Counts the FLOPs of the matrix products, convolutions and fused attention that a step ran.

A multiply-add is two FLOPs. Attention is counted in full, whatever its mask, and its backward
includes the scores that the kernel computes again.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

Shapes = Sequence[Sequence[int]]

_ATTENTION = frozenset(
    f"_scaled_dot_product_{kernel}"
    for kernel in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
    )
)
_COUNTED = frozenset(
    {"mm", "bmm", "_int_mm", "_scaled_mm", "addmm", "baddbmm", "addbmm", "_addmm_activation"}
    | {"_grouped_mm", "convolution", "convolution_backward"}
    | _ATTENTION
    | {f"{name}_backward" for name in _ATTENTION}
)


def executed_flops(events: Iterable[Any]) -> int:
    """Sums over profiler events. An op that a counted op calls is not counted again."""
    counted = [event for event in events if _op(event) in _COUNTED]
    busy_until: dict[int, int] = {}
    total = 0
    for event in sorted(counted, key=lambda event: (event.start_ns(), -event.end_ns())):
        thread = event.start_thread_id()
        if event.start_ns() >= busy_until.get(thread, 0):
            busy_until[thread] = event.end_ns()
            total += op_flops(_op(event), event.shapes(), event.concrete_inputs())
    return total


def op_flops(op: str, shapes: Shapes, arguments: Sequence[Any]) -> int:
    """Returns one op's FLOPs. ``shapes`` and ``arguments`` follow the order of its schema."""
    match op:
        case "mm" | "bmm" | "_int_mm" | "_scaled_mm" | "_grouped_mm":
            return 2 * math.prod(shapes[0]) * shapes[1][-1]
        case "addmm" | "baddbmm" | "addbmm" | "_addmm_activation":
            return 2 * math.prod(shapes[1]) * shapes[2][-1]
        case "convolution":
            image, weight = shapes[:2]
            transposed = arguments[6]
            sides = image[2:] if transposed else _output_sides(image, weight, *arguments[3:6])
            return 2 * image[0] * math.prod(sides) * math.prod(weight)
        case "convolution_backward":
            gradient, image, weight = shapes[:3]
            transposed, wanted = arguments[7], sum(arguments[10][:2])
            sides = (image if transposed else gradient)[2:]
            return int(wanted) * 2 * image[0] * math.prod(sides) * math.prod(weight)
        case _ if op in _ATTENTION:
            return _attention(shapes[:3], key_products=1, value_products=1)
        case _ if op.removesuffix("_backward") in _ATTENTION:
            return _attention(shapes[1:4], key_products=3, value_products=2)
    return 0


def _op(event: Any) -> str:
    name: str = event.name()
    return name[6:].removesuffix("_") if name.startswith("aten::") else ""


def _output_sides(image: Sequence[int], weight: Sequence[int], *settings: list[int]) -> list[int]:
    rank = len(weight) - 2
    stride, padding, dilation = (each * rank if len(each) == 1 else each for each in settings)
    return [
        (side + 2 * pad - gap * (kernel - 1) - 1) // step + 1
        for side, kernel, step, pad, gap in zip(
            image[2:], weight[2:], stride, padding, dilation, strict=True
        )
    ]


def _attention(shapes: Shapes, key_products: int, value_products: int) -> int:
    query, key, value = shapes
    scores = math.prod(query[:-1]) * key[-2]
    return 2 * scores * (key_products * query[-1] + value_products * value[-1])
