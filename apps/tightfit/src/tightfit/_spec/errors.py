"""Turns what is wrong with a spec into messages that give the place, the cause and the remedy."""

import difflib
import re
import reprlib
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pydantic import ValidationError
from pydantic_core import ErrorDetails

KeyPath = tuple[str | int, ...]

_MOST_SHOWN = 10
"""The most errors listed in one message: about a screenful."""
_LONGEST_WORD, _LONGEST_MESSAGE = 300, 1900
"""Limits in characters, chosen so that a long path stays whole and a message fits on a screen."""
_CONSTRAINTS = {
    "bool_parsing": "must be true or false",
    "bool_type": "must be true or false",
    "dict_type": "must be a set of 'key: value' lines",
    "model_type": "must be a set of 'key: value' lines",
    "finite_number": "must be a finite number",
    "float_parsing": "must be a number, such as 1.5",
    "float_type": "must be a number, such as 1.5",
    "greater_than": "is out of range: it must be above {gt:g}",
    "greater_than_equal": "is out of range: it must be at least {ge:g}",
    "less_than_equal": "is out of range: it must be at most {le:g}",
    "path_type": "must be the path of a folder",
    "string_type": "must be text; put it in quotes",
    "tuple_type": "must be a list",
}


class SpecError(ValueError):
    """A spec or a budget cannot be used. The message gives the file, the line and the cause."""

    def __init__(self, message: str = "") -> None:
        """Cuts the middle out of an overlong word or message, since values are echoed."""
        words = re.sub(
            rf"\S{{{_LONGEST_WORD},}}", lambda word: _cut(word[0], _LONGEST_WORD), message
        )
        super().__init__(_cut(words, _LONGEST_MESSAGE))


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}...{text[-most // 2 :]}"


class KeyRefusedError(ValueError):
    """Raised by a validator of a whole section to blame some of its keys, each with a cause."""

    def __init__(self, causes: Mapping[str, str]) -> None:
        super().__init__(" ".join(f"{key}: {cause}" for key, cause in causes.items()))
        self.causes = causes


@dataclass(frozen=True)
class Origin:
    """The file that a spec came from, if any, and the line of each key in it."""

    file: str | None = None
    lines: Mapping[KeyPath, int] = field(default_factory=dict)

    def prefix(self, path: KeyPath) -> str:
        """Returns ``file:line: `` for the key at ``path``, or for the nearest key around it."""
        if self.file is None:
            return ""
        while path and path not in self.lines:
            path = path[:-1]
        return f"{self.file}:{self.lines.get(path, 1)}: "


def fold(name: str) -> str:
    """Returns the form in which keys and names are compared: ``Min-Cut`` is ``min_cut``."""
    return unicodedata.normalize("NFKC", name).strip().lower().replace("-", "_").replace(" ", "_")


def choose(name: object, choices: Iterable[str], what: str, remedy: str = "") -> str:
    """Returns the choice that ``name`` spells. Raises ``ValueError``, with the nearest one."""
    by_fold = {fold(choice): choice for choice in choices}
    if isinstance(name, str) and fold(name) in by_fold:
        return by_fold[fold(name)]
    near = difflib.get_close_matches(fold(name), by_fold, n=1) if isinstance(name, str) else []
    guess = f" Did you mean {by_fold[near[0]]!r}?" if near else ""
    listed = f" Choose from {', '.join(by_fold.values())}." if by_fold else ""
    raise ValueError(f"{_shown(name)} is not {what}.{guess}{listed}{remedy}")


def explain(error: ValidationError, origin: Origin) -> SpecError:
    """Returns a ``SpecError`` with one line for each problem that pydantic found."""
    lines = [
        f"{origin.prefix(path)}{_dotted(path)}: {cause}"
        for details in error.errors()
        for path, cause in _problems(details)
    ]
    if len(lines) > _MOST_SHOWN:
        lines[_MOST_SHOWN:] = [f"...and {len(lines) - _MOST_SHOWN} more."]
    return SpecError("\n".join(lines))


def _problems(details: ErrorDetails) -> list[tuple[KeyPath, str]]:
    path, context = details["loc"], details.get("ctx", {})
    raised = context.get("error")
    if isinstance(raised, KeyRefusedError):
        return [((*path, key), cause) for key, cause in raised.causes.items()]
    if isinstance(raised, ValueError):
        return [(path, str(raised))]
    value = _shown(details["input"])
    if constraint := _CONSTRAINTS.get(details["type"]):
        return [(path, f"{value} {constraint.format(**context)}.")]
    return [(path, f"{value} is refused. {details['msg']}.")]


def _shown(value: object) -> str:
    return "an empty value" if value is None else reprlib.repr(value)


def _dotted(path: KeyPath) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return "".join(steps).removeprefix(".") or "spec"
