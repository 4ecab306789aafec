"""Builds plain data from YAML, with the line of every key.

Values are built straight from the parser's events, so no tag can construct an object, and the
limits below apply while the file is read, not after it has been expanded.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tightfit._spec.errors import KeyPath, Origin, SpecError, fold

MAX_DEPTH = 20
"""A spec nests five deep, and this stays far from the recursion limit."""
MAX_VALUES = 5_000  # counting an alias as everything it stands for

_WORDS = (
    dict.fromkeys(("", "~", "null"))
    | dict.fromkeys(("true", "yes", "on"), True)
    | dict.fromkeys(("false", "no", "off"), False)
)
_INTEGER = re.compile(r"[+-]?[0-9](?:_?[0-9]){0,100}")
_FLOAT = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")


def parse_yaml(text: str, path: Path) -> tuple[object, Origin]:
    """Returns the data and each key's line. Raises ``SpecError``, or a PyYAML syntax error."""
    value = _Builder(path, yaml.parse(text, Loader=yaml.SafeLoader)).document()
    return value.data, Origin(str(path), value.lines)


@dataclass(frozen=True)
class _Value:
    data: object
    lines: dict[KeyPath, int] = field(default_factory=dict)  # of the keys inside, by relative path
    size: int = 1
    depth: int = 0


class _Builder:
    """Assembles one document from parser events."""

    def __init__(self, path: Path, events: Iterator[yaml.Event]) -> None:
        self._path = path
        self._events = events
        self._anchors: dict[str | None, _Value] = {}
        self._count = 0

    def document(self) -> _Value:
        found = _Value(None)
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), 0)
                if value.data is not None and found.data is not None:
                    raise self._error(event, "a second document starts here. Keep one per file.")
                if value.data is not None:
                    found = value
        return found

    def _value(self, event: yaml.Event, depth: int) -> _Value:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    event,
                    f"*{event.anchor} refers to no complete anchor above it. "
                    "If it is a pattern, put it in quotes.",
                )
            value = self._anchors[event.anchor]
            self._spend(event, value.size, depth + value.depth)
            return value
        assert isinstance(event, yaml.ScalarEvent | yaml.CollectionStartEvent)
        self._spend(event, 1, depth)
        if event.tag is not None:
            tag = event.tag.replace("tag:yaml.org,2002:", "!!")
            raise self._error(event, f"the tag {tag} is not allowed: a spec is data. Remove it.")
        if isinstance(event, yaml.ScalarEvent):
            value = _Value(event.value if event.style else _scalar(event.value))
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(depth + 1)
        else:
            value = self._mapping(depth + 1)
        self._anchors[event.anchor] = value
        return value

    def _sequence(self, depth: int) -> _Value:
        items = [(_line(event), self._value(event, depth)) for event in self._children()]
        return _collection([value.data for _, value in items], dict(enumerate(items)))

    def _mapping(self, depth: int) -> _Value:
        entries: dict[str, tuple[int, _Value]] = {}
        for event in self._children():
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be a plain name.")
            self._value(event, depth)
            if event.value in entries:
                first = entries[event.value][0]
                raise self._error(
                    event, f"duplicate key {event.value!r}, first given on line {first}. Keep one."
                )
            entries[event.value] = (_line(event), self._value(next(self._events), depth))
        data = {key: value.data for key, (_, value) in entries.items()}
        if "<<" in data:
            merged = data.pop("<<")
            for base in merged if isinstance(merged, list) else [merged]:
                if not isinstance(base, dict):
                    where = f"{self._path}:{entries['<<'][0]}"
                    raise SpecError(f"{where}: '<<' merges only 'key: value' lines. Remove it.")
                data = base | data
        return _collection(data, {fold(key): entry for key, entry in entries.items()})

    def _children(self) -> Iterator[yaml.Event]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _spend(self, event: yaml.Event, size: int, depth: int) -> None:
        self._count += size
        if depth > MAX_DEPTH:
            raise self._error(event, f"nested past the limit of {MAX_DEPTH} levels. Flatten it.")
        if self._count > MAX_VALUES:
            raise self._error(
                event, f"past the limit of {MAX_VALUES} values, with aliases expanded. Shorten it."
            )

    def _error(self, event: yaml.Event, cause: str) -> SpecError:
        return SpecError(f"{self._path}:{_line(event)}: {cause}")


def _collection(
    data: object, children: dict[str, tuple[int, _Value]] | dict[int, tuple[int, _Value]]
) -> _Value:
    lines: dict[KeyPath, int] = {}
    for key, (line, child) in children.items():
        lines[key,] = line
        lines |= {(key, *path): inner for path, inner in child.lines.items()}
    size = 1 + sum(child.size for _, child in children.values())
    depth = 1 + max((child.depth for _, child in children.values()), default=0)
    return _Value(data, lines, size, depth)


def _scalar(text: str) -> object:
    """Unlike PyYAML, reads ``1e9`` as a number, ``010`` as ten, and no dates or base 60."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1
