"""What the code that calls `backward()` may be known to do before it calls `step()`."""

from collections.abc import Iterable
from types import FrameType


class TrainingLoop:
    """Answers for a loop of which nothing is known. A subclass may read a library's settings."""

    def conflicts(self, caller: FrameType) -> Iterable[tuple[str, str]]:
        """Returns each setting that rules out an update in backward, with a remedy."""
        return ()

    def logs_norm(self, caller: FrameType) -> bool:
        """True if the loop that made this call of `backward()` logs the gradients' norm."""
        return False

    def is_taking_norm(self, reader: FrameType) -> bool:
        """True if a `.grad` is being read for that log, which needs only its norm."""
        return False
