"""The largest batch that is yet to come, for which the first step is planned too."""

from collections.abc import Mapping


class Largest(dict[int, int]):
    """For a side of the batch, the most that it may grow to, with how that is known.

    If the job `accumulates`, that batch may find the gradients of earlier micro-batches.
    """

    def __init__(
        self,
        sides: Mapping[int, int],
        cause: str,
        is_certain: bool = True,
        accumulates: bool = False,
    ) -> None:
        super().__init__(sides)
        self.cause, self.is_certain, self.accumulates = cause, is_certain, accumulates
