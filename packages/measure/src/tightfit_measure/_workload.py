"""A model with one batch, and the training step that they make."""

import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

Loss = Callable[..., torch.Tensor]


class WorkloadError(ValueError):
    """A workload cannot be found, built or used as asked."""


@dataclass(frozen=True)
class Batches:
    """The batch of a workload that can make one of any size."""

    make: Callable[[int, Any], Mapping[str, torch.Tensor]]
    """Makes a batch from a number of rows and their length."""
    rows: int
    length: int | None
    """The tokens in a row, or None for images."""
    longest: int | None = None
    """The most tokens that the model takes in a row."""


@dataclass(frozen=True, eq=False)
class Workload:
    """A model and its batch: a mapping of keyword arguments, or a tuple of positional ones.

    The model returns a scalar loss: alone, first in a tuple, or as the key or attribute ``loss``.
    """

    name: str
    model: torch.nn.Module
    batch: Mapping[str, Any] | tuple[Any, ...]
    batches: Batches | None = None
    micro_batches: int = 1
    """How often a step runs the batch, adding up the gradients."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def resized(self, rows: int, length: int | None) -> "Workload":
        """Returns the same model with a batch of another size. It needs ``batches``."""
        if self.batches is None:
            raise WorkloadError(f"{self.name} brings its own batch. Use an hf: workload.")
        batch = {key: x.to(self.device) for key, x in self.batches.make(rows, length).items()}
        return replace(self, batch=batch, batches=replace(self.batches, rows=rows, length=length))

    def loss_function(self) -> Loss:
        """Returns a new function from the batch to the loss alone, ready to be compiled.

        A compiled graph that also returned logits would pay for their gradient.
        """
        model = self.model

        def loss(*args: Any, **kwargs: Any) -> torch.Tensor:
            return _loss_in(model(*args, **kwargs))

        # Dynamo keeps compiled code on the code object, and the sizes it has seen under its name.
        # A renamed copy keeps one compilation from using up the recompile limit of the next.
        code = loss.__code__.replace(co_name=f"loss_of_{''.join(filter(str.isalnum, self.name))}")
        return types.FunctionType(code, loss.__globals__, closure=loss.__closure__)

    def forward(self, loss: Loss) -> torch.Tensor:
        return loss(**self.batch) if isinstance(self.batch, Mapping) else loss(*self.batch)

    def backward(self, loss: Loss) -> torch.Tensor:
        """Runs forward and backward, leaves the gradients on the model, and returns the loss."""
        for _ in range(self.micro_batches):
            value = self.forward(loss)
            value.backward()
        return value.detach()

    def step(self, loss: Loss) -> Callable[[], None]:
        """Returns a step of forward and backward that drops its gradients, as the meters expect."""

        def step() -> None:
            self.backward(loss)
            self.model.zero_grad(set_to_none=True)

        return step

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns any error of an uncompiled run, except out of memory, into ``WorkloadError``."""
        try:
            yield
        except (WorkloadError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise WorkloadError(
                f"{self.name} fails without tightfit. Check that model(batch) trains in eager. "
                f"{type(error).__name__}: {error}"
            ) from error


def _loss_in(output: Any) -> torch.Tensor:
    loss: object
    if isinstance(output, torch.Tensor):
        loss = output
    elif hasattr(output, "loss"):
        loss = output.loss
    elif isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = output[0] if isinstance(output, tuple | list) and output else None
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = (
            f"a tensor of shape {tuple(loss.shape)}"
            if isinstance(loss, torch.Tensor)
            else f"a {type(output).__name__} with no loss"
        )
        raise WorkloadError(
            f"The model returned {found}, and a step needs a scalar loss. "
            "Put the labels in the batch, or wrap the model in a module that computes the loss."
        )
    return loss
