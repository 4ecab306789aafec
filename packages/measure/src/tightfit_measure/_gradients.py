"""Compares the gradients of a compiled step with eager's."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from tightfit_measure._workload import Loss, Workload

Gradients = dict[str, torch.Tensor]

# A gradient that is zero in exact arithmetic, like a key bias's, is all rounding error. So none is
# measured against less than this share of the largest gradient's norm.
_SMALLEST_SCALE = 1e-3
_NOISE_MARGIN = 4


@dataclass(frozen=True)
class GradientCheck:
    """How far two sets of gradients are apart."""

    difference: float  # the largest |ours - eager| / |eager| over parameters, in the 2-norm
    parameter: str  # where that is
    tolerance: float
    dropout_off: bool

    @property
    def matches(self) -> bool:
        return self.difference <= self.tolerance


def check_gradients(workload: Workload, loss: Loss) -> GradientCheck | None:
    """Runs ``loss``, a compiled ``workload.loss_function()``, beside eager on the same weights.

    Compilers draw other random numbers than eager, so a step that draws any is compared with
    dropout off, which compiles ``loss`` again. If it still draws some, the result is ``None``.
    Parameters, buffers and training modes are left as they were, and gradients are dropped.
    """
    eager = workload.loss_function()
    with ExitStack() as stack:
        expected, dropout = _gradients(workload, eager)
        if dropout:
            stack.enter_context(_dropout_off(workload.model))
            expected, still_random = _gradients(workload, eager)
            if still_random:
                return None
        difference, parameter = _difference(_gradients(workload, loss)[0], expected)
        epsilon = max((torch.finfo(each.dtype).eps for each in expected.values()), default=0.0)
        tolerance = max(1e-4, 4 * epsilon)
        if difference > tolerance:
            # Deep ReLU networks amplify rounding, so ask how far eager is from itself.
            with _last_bits_changed(workload.model):
                noise, _ = _difference(_gradients(workload, eager)[0], expected)
            if math.isfinite(noise):
                tolerance = max(tolerance, _NOISE_MARGIN * noise)
    return GradientCheck(difference, parameter, tolerance, dropout)


def _gradients(workload: Workload, loss: Loss) -> tuple[Gradients, bool]:
    """Returns the gradients, on the CPU, and whether the step drew random numbers."""
    model = workload.model
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    before = _random_state(workload.device)
    model.zero_grad(set_to_none=True)
    try:
        workload.backward(loss)
        gradients = {
            name: parameter.grad.to_dense().cpu()
            for name, parameter in model.named_parameters()
            if parameter.grad is not None
        }
    finally:
        model.zero_grad(set_to_none=True)
        with torch.no_grad():
            for buffer, saved in buffers:
                if not torch.equal(buffer, saved):
                    buffer.copy_(saved)
    return gradients, not torch.equal(before, _random_state(workload.device))


def _random_state(device: torch.device) -> torch.Tensor:
    on_device = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_device])


def _difference(ours: Gradients, expected: Gradients) -> tuple[float, str]:
    norms = {name: _norm(gradient) for name, gradient in expected.items()}
    smallest = _SMALLEST_SCALE * max(norms.values(), default=0.0) or 1.0
    zero = torch.zeros(())

    def apart(name: str) -> float:
        distance = _norm(ours.get(name, zero) - expected.get(name, zero))
        relative = distance / max(norms.get(name, 0.0), smallest)
        return math.inf if math.isnan(relative) else relative

    return max(((apart(name), name) for name in ours | expected), default=(0.0, ""))


def _norm(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.abs(), dtype=torch.float64))


@contextmanager
def _dropout_off(model: torch.nn.Module) -> Iterator[None]:
    """Switches to eval mode, except batch norm and RNNs, whose cuDNN backward needs train mode."""
    with ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, torch.nn.RNNBase):
                undo.callback(setattr, module, "dropout", module.dropout)
                module.dropout = 0.0
            elif not hasattr(module, "track_running_stats"):
                undo.callback(setattr, module, "training", module.training)
                module.training = False
        yield


@contextmanager
def _last_bits_changed(model: torch.nn.Module) -> Iterator[None]:
    generator = torch.Generator().manual_seed(0)
    weights = [each.detach() for each in model.parameters() if each.is_floating_point()]
    with ExitStack() as undo:
        for weight in weights:
            undo.callback(weight.copy_, weight.to("cpu", copy=True))
            signs = torch.randint(-1, 2, weight.shape, generator=generator).to(weight)
            weight.mul_(1 + signs * torch.finfo(weight.dtype).eps)
        yield
