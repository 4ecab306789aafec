"""What decides a model's result besides its arguments, kept so that it can be put back."""

import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


class Moment:
    """The generators, autocast and the modules' modes. It takes no tensor memory."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self._modules, self._modes = modules, [module.training for module in modules]
        self._casts = {
            kind: (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")
        }
        generators = torch.default_generator, *torch.cuda.default_generators
        self._draws = [(each, each.clone_state()) for each in generators]
        self._python, self._numpy = random.getstate(), np.random.get_state()

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Afterwards all is as it is now, with buffers such as running statistics."""
        with ExitStack() as stack:
            stack.callback(Moment(self._modules)._put_back)
            buffers = list(self._modules[0].buffers())
            stack.callback(_load, buffers, copies_of(buffers))
            stack.enter_context(torch.inference_mode(False))  # It turns gradients on too.
            for kind, (dtype, is_on) in self._casts.items():
                stack.enter_context(torch.autocast(kind, dtype, is_on))
            self._put_back()
            yield

    def _put_back(self) -> None:
        for module, is_training in zip(self._modules, self._modes, strict=True):
            module.training = is_training
        for generator, clone in self._draws:
            generator.set_state(clone.get_state())
        random.setstate(self._python)
        np.random.set_state(self._numpy)


def copies_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Off the device: in pinned memory for a card, and in a nameless file for the CPU."""
    sizes = [0 if each.is_cuda else -(-each.nbytes // 64) * 64 for each in tensors]
    with tempfile.TemporaryFile() as file:
        file.writelines(bytes(size) for size in [*sizes, 1])  # A full disk is an error here.
        file.flush()
        places = torch.from_numpy(np.memmap(file, mode="r+"))[:-1].split(sizes)
    return [
        (
            torch.empty(each.shape, dtype=each.dtype, pin_memory=True)
            if each.is_cuda
            else place[: each.nbytes].view(each.dtype).view(each.shape)
        ).copy_(each.detach(), non_blocking=True)
        for each, place in zip(tensors, places, strict=True)
    ]


@contextmanager
def holding(tensors: Sequence[torch.Tensor], copies: Sequence[torch.Tensor]) -> Iterator[None]:
    """The tensors have the copies' values for a while, if there are any, unseen by autograd."""
    changed = tensors[: len(copies)]
    now = copies_of(changed)
    _load(changed, copies)
    try:
        yield
    finally:
        _load(changed, now)


def _load(tensors: Sequence[torch.Tensor], copies: Sequence[torch.Tensor]) -> None:
    for tensor, copy in zip(tensors, copies, strict=True):
        if 0 not in tensor.stride():  # An expanded one, such as position ids, cannot be written.
            tensor.data.copy_(copy)
