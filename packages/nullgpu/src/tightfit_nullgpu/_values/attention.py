"""CUDA's three attention kernels, with what each assumes and its host code does not check.

Paths are under `aten/src/ATen/native` in torch's source. The host code has run already, and has
refused what it does check: dtypes, shapes, and the memory-efficient kernel's alignments.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tightfit_nullgpu._values.device import ContractError
from tightfit_nullgpu._values.softmax import Attention

State = tuple[int, int] | None
"""The generator's seed and offset, if the call has dropout."""

_VECTOR = 16
"""The bytes that flash attention and cuDNN load at once."""
_SUMS_PADDED_TO = 32
"""`kAlignLSE` in transformers/cuda/mem_eff_attention/kernel_forward.h."""


def _require(holds: bool, kernel: str, what: str, tensor: Tensor) -> None:
    if not holds:
        raise ContractError(
            f"{kernel} assumes {what}, but got shape {tuple(tensor.shape)} with strides "
            f"{tensor.stride()} at offset {tensor.storage_offset()}."
        )


def _require_vectors(kernel: str, *tensors: Tensor) -> None:
    for each in tensors:
        steps = [step for side, step in zip(each.shape, each.stride(), strict=True) if side > 1]
        is_aligned = all(step == 1 or step * each.itemsize % _VECTOR == 0 for step in steps)
        is_aligned = is_aligned and each.stride(-1) == 1 and each.data_ptr() % _VECTOR == 0
        _require(is_aligned, kernel, f"rows that start at multiples of {_VECTOR} bytes", each)


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [each.transpose(-3, -2) for each in tensors]


def _keep_state(state: State, seed: Tensor, offset: Tensor) -> None:
    if state:
        seed.fill_(state[0] % 2**63)
        offset.fill_(state[1])


def _dropout(given: dict[str, Any], seed: Tensor, offset: Tensor) -> tuple[float, int]:
    rate = given["dropout_p"]
    return rate, hash((int(seed), int(offset))) if rate else 0


# Flash attention: transformers/cuda/flash_attn/flash_api.cpp, and the kernels that it launches.


def _flash_sequences(given: dict[str, Any], state: Tensor) -> Iterator[tuple[Any, Any, Attention]]:
    """Yields each sequence's index into the queries, its index into the keys, and its attention."""
    query, key, value = given["query"], given["key"], given["value"]
    # `set_params_fprop` passes any strides on, and flash_fwd_kernel.h copies 128 bits at a time.
    _require_vectors("Flash attention", query, key, value)
    for name in "seqused_k", "alibi_slopes", "block_table", "grad_logsumexp":
        if given.get(name) is not None:
            raise NotImplementedError(f"The null GPU has no values for flash attention's {name}.")
    if given["cum_seq_q"] is None:
        places: Any = [(row, row) for row in range(len(query))]
    else:
        of_queries = _sequences(given["cum_seq_q"], given["max_q"], query)
        places = zip(of_queries, _sequences(given["cum_seq_k"], given["max_k"], key), strict=True)
    left, right = (given[f"window_size_{side}"] for side in ("left", "right"))
    right = 0 if given["is_causal"] else right
    rate, seed = _dropout(given, state[0], state[1])
    for number, (rows, keys) in enumerate(places):
        operands = _heads_first(query[rows], key[keys], value[keys])
        corner = len(key[keys]) - len(query[rows])  # mask.h aligns the last query and the last key.
        band = (
            -math.inf if left is None or left < 0 else corner - left,
            math.inf if right is None or right < 0 else corner + right,
        )
        yield rows, keys, Attention(operands, None, band, given["scale"], rate, seed + number)


def _sequences(bounds: Tensor, longest: int, tokens: Tensor) -> list[slice]:
    """Returns each sequence's slice. The kernel skips tokens past `longest` or in no sequence."""
    lengths = bounds.diff()
    is_whole = bounds[0] == 0 and bounds[-1] == len(tokens) and lengths.min() >= 0
    if not (is_whole and lengths.max() <= longest):
        raise ContractError(
            f"Flash attention assumes rising bounds from 0 to {len(tokens)}, at most {longest} "
            f"apart, but got {bounds.tolist()}."
        )
    return [slice(*pair) for pair in pairwise(bounds.tolist())]


def _flash_sums(sums: Tensor, rows: int | slice) -> Tensor:
    return sums[rows] if isinstance(rows, int) else sums[:, rows]


def _flash(results: Any, state: State, **given: Any) -> None:
    output, sums, kept = results[:3]
    _keep_state(state, kept[0], kept[1])
    for rows, _, attention in _flash_sequences(given, kept):
        # flash_fwd_kernel.h gives a query that sees no key an output of 0 and a sum of infinity.
        made, of_rows = attention.forward(empty_sum=math.inf)
        output[rows] = made.transpose(0, 1)
        _flash_sums(sums, rows).copy_(of_rows)


def _flash_backward(results: Any, state: State, **given: Any) -> None:
    query, sums = given["query"], given["logsumexp"]
    # `mha_bwd` and `mha_varlen_bwd` pass on only the pointer of the sums.
    is_dense = sums.is_contiguous() and sums.shape == query.transpose(-3, -2).shape[:-1]
    _require(is_dense and sums.dtype == torch.float32, "Flash attention", "dense row sums", sums)
    kept = given["rng_state"] if given["dropout_p"] else torch.zeros(2)
    for rows, keys, attention in _flash_sequences(given, kept):
        incoming, output = _heads_first(given["grad_out"][rows], given["out"][rows])
        made = _heads_first(*attention.backward(incoming, output, _flash_sums(sums, rows))[:3])
        results[0][rows], results[1][keys], results[2][keys] = made


# The memory-efficient kernel: transformers/cuda/mem_eff_attention.


def _efficient_rows(given: dict[str, Any], seed: Tensor, offset: Tensor) -> Iterator[Attention]:
    if given["cu_seqlens_q"] is not None or given["window_size"]:
        raise NotImplementedError("The null GPU has no values for this form of attention.")
    query, key, value, bias = given["query"], given["key"], given["value"], given["bias"]
    # `CustomMaskType` in kernel_forward.h: none, from the top left, or from the bottom right.
    last = (math.inf, 0, key.size(1) - query.size(1))[given["custom_mask_type"]]
    rate, start = _dropout(given, seed, offset)
    for row in range(len(query)):
        operands, own = _heads_first(query[row], key[row], value[row]), _row_of(bias, row)
        yield Attention(operands, own, (-math.inf, last), given["scale"], rate, start + row)


def _row_of(bias: Tensor | None, row: int) -> Tensor | None:
    return bias if bias is None or bias.dim() < 4 else bias[row % len(bias)]


def _efficient(results: Any, state: State, **given: Any) -> None:
    output, sums, seed, offset = results[:4]
    _keep_state(state, seed, offset)
    for row, attention in enumerate(_efficient_rows(given, seed, offset)):
        # The end of `attention_kernel` in kernel_forward.h sets both of these.
        made, of_rows = attention.forward(empty_sum=0.0)
        output[row] = made.transpose(0, 1)
        if sums.numel():
            sums[row].fill_(math.inf)[:, : of_rows.size(1)] = of_rows


def _efficient_backward(results: Any, state: State, **given: Any) -> None:
    kernel, output, sums = "The memory-efficient backward", given["out"], given["logsumexp"]
    _batch, count, heads, width = output.shape
    if output.itemsize == 2:  # kernel_backward.h: `kKernelComputesDelta`, and `o_strideM`.
        is_packed = (count == 1 or output.stride(1) == heads * width) and output.stride(3) == 1
        _require(is_packed, kernel, "an output whose rows are heads times width apart", output)
    # It has `lse_strideB` and `lse_strideH` only, and loads whole blocks with no bounds check.
    is_padded = sums.stride(2) == 1 and sums.size(2) >= count + -count % _SUMS_PADDED_TO
    _require(is_padded, kernel, f"dense row sums, padded to {_SUMS_PADDED_TO} queries", sums)
    padding = sums[..., count : count + -count % _SUMS_PADDED_TO]
    sums = sums[..., :count].where((padding == math.inf).all(-1, keepdim=True), math.nan)
    attentions = _efficient_rows(given, given["philox_seed"], given["philox_offset"])
    for row, attention in enumerate(attentions):
        incoming, own = _heads_first(given["grad_out_"][row], output[row])
        *made, of_bias = attention.backward(incoming, own, sums[row])
        results[0][row], results[1][row], results[2][row] = _heads_first(*made)
        if given["bias_requires_grad"]:
            results[3][row] = of_bias


# cuDNN: cudnn/MHA.cpp. Its own kernels are closed, so this is only what torch tells them.


def _cudnn_rows(given: dict[str, Any], seed: Tensor, offset: Tensor) -> Iterator[Attention]:
    if given["cum_seq_q"] is not None:
        raise NotImplementedError("The null GPU has no values for cuDNN's packed sequences.")
    operands, band = [given[name] for name in ("query", "key", "value")], (-math.inf, math.inf)
    _require_vectors("cuDNN's attention", *operands)
    band = (-math.inf, 0) if given["is_causal"] else band
    rate, start = _dropout(given, seed, offset)
    for row in range(len(operands[0])):
        own, bias = [each[row] for each in operands], _row_of(given["attn_bias"], row)
        yield Attention(own, bias, band, given["scale"], rate, start + row)


def _cudnn(results: Any, state: State, **given: Any) -> None:
    (output, sums), (seed, offset) = results[:2], results[6:8]
    _keep_state(state, seed, offset)
    for row, attention in enumerate(_cudnn_rows(given, seed, offset)):
        output[row], of_rows = attention.forward(empty_sum=0.0)
        if given["compute_log_sumexp"]:
            sums[row] = of_rows.view_as(sums[row])


def _cudnn_backward(results: Any, state: State, **given: Any) -> None:
    kernel, query = "cuDNN's backward", given["query"]
    output, sums = given["out"], given["logsumexp"]
    # `MHACacheKeyWrapper` has the strides of the queries, keys and values, and of nothing else.
    # So a cached plan reads these two as its forward laid them out.
    order = sorted(range(4), key=query.stride, reverse=True)
    _require(output.permute(order).is_contiguous(), kernel, "the forward's own layout", output)
    _require(sums.is_contiguous(), kernel, "dense row sums", sums)
    sums = sums.view(query.shape[:3])
    attentions = _cudnn_rows(given, given["philox_seed"], given["philox_offset"])
    for row, attention in enumerate(attentions):
        made = attention.backward(given["grad_out"][row], output[row], sums[row])
        results[0][row], results[1][row], results[2][row] = made[:3]


KERNELS: dict[str, Callable[..., None]] = {
    "aten::_flash_attention_forward": _flash,
    "aten::_flash_attention_backward": _flash_backward,
    "aten::_efficient_attention_forward": _efficient,
    "aten::_efficient_attention_backward": _efficient_backward,
    "aten::_cudnn_attention_forward": _cudnn,
    "aten::_cudnn_attention_backward": _cudnn_backward,
}
"""The emulations by op name. Each fills its first argument: the real kernel's results."""
