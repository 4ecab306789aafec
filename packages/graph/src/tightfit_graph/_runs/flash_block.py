"""Runs a few heads of attention that was spelled out with flash attention, in place of its tiles.

Operands are (head, position, width). A sink is one more term in each row's sum, so it only scales
the kernel's output, and enters backward through the row sums.
"""

from collections.abc import Mapping

import torch

from tightfit_graph._runs.attention_kernels import Flash, has_flash, has_sequences, in_order


def flash_block(
    given: Mapping[str, torch.Tensor], is_causal: bool, scale: float
) -> dict[str, torch.Tensor] | None:
    """Returns the "output", or given the "incoming" gradient, that of each operand by its name.

    It returns None if this card has no kernel for the operands.
    """
    operands = [in_order(given[name][None], (0, 2, 1, 3)) for name in ("query", "key", "value")]
    if not has_flash(operands):
        return None
    kernel = Flash(is_causal, scale, is_dense=not has_sequences(operands[0].device))
    output, sums = kernel.forward(*operands)
    if "sinks" in given:
        sinks = given["sinks"].reshape(sums.shape).float()
        output.mul_(torch.sigmoid(sums - sinks)[..., None])
        sums = torch.logaddexp(sums, sinks)
    if "incoming" not in given:
        return {"output": output[0]}
    incoming = in_order(given["incoming"][None], (0, 2, 1, 3))
    found = {}
    if "sinks" in given:
        through_output = output.float().mul_(incoming).sum(3)
        found["sinks"] = -((sinks - sums).exp() * through_output).sum(2).view(-1, 1, 1)
    gradients = kernel.backward(incoming, operands, output, sums)
    return found | {
        n: each[0] for n, each in zip(("query", "key", "value"), gradients, strict=True)
    }
