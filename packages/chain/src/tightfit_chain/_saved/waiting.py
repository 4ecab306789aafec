"""A forward that waits for its backward, and can still make room for another call."""

from collections.abc import Iterable
from typing import Any

from tightfit_chain import _torch
from tightfit_chain._saved.hold import Hold


class Waiting:
    """The links that keep their saved tensors, each with its bytes. Autograd's `node` holds it."""

    def __init__(self, links: Iterable[tuple[Hold, int]], node: Any) -> None:
        self._links = list(links)
        node.register_prehook(self._end)

    def let_go(self) -> int:
        """Has backward run those links again, and returns the bytes that this frees."""
        freed = 0
        for hold, size in self._links:
            if hold.forward and hold.forward.is_intact and size > hold.forward.kept_bytes:
                freed += size - hold.forward.kept_bytes
                with _torch.inference_mode(False):
                    hold.recompute()
        self._links.clear()
        return freed

    def _end(self, _: object) -> None:
        self._links.clear()  # Backward frees each link's inputs as it passes.
