"""Reads a YAML or JSON spec file into plain data, with the line of every key.

Values are built straight from the parser's events, so no tag can construct an object, and the
limits below apply while the file is read, not after it has been expanded.
"""

import codecs
import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tightfit._budget import parse_budget
from tightfit._spec_errors import KeyPath, Origin, SpecError, fold

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 5_000  # counting an alias as everything it stands for

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WORDS = (
    dict.fromkeys(("", "~", "null"))
    | dict.fromkeys(("true", "yes", "on"), True)
    | dict.fromkeys(("false", "no", "off"), False)
)
_INTEGER = re.compile(r"[+-]?[0-9](?:_?[0-9]){0,100}")
_FLOAT = re.compile(r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?")
_PASTED_SPACES = str.maketrans(dict.fromkeys("\u00a0\u2007\u202f", " "))


def read_spec_file(path: Path) -> tuple[object, Origin]:
    """The file's data (``None`` if it is empty) and where each key is. Raises ``SpecError``."""
    text = _decode(_read(path), path)
    text = re.sub(r"\r\n?", "\n", text).translate(_PASTED_SPACES)
    text = _json_as_yaml(text)
    try:
        value = _Builder(path, yaml.parse(text, Loader=yaml.SafeLoader)).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, path) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SpecError(
            f"{path}:{line}: the control character {text[error.position]!r} is not allowed. "
            "Remove it, or check that this is a text file."
        ) from None
    return value.data, Origin(str(path), value.lines)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise SpecError(f"{path}: no such file. {_missing_file_remedy(path)}") from None
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise SpecError(f"{path}: cannot be read ({cause}). Name a YAML or JSON file.") from None
    if len(raw) > MAX_BYTES:
        raise SpecError(
            f"{path}: over the 1 MiB limit for a spec. Check that it is the right file."
        )
    return raw


def _missing_file_remedy(path: Path) -> str:
    try:
        return f"For a budget, write budget={str(parse_budget(str(path)))!r} or --budget."
    except ValueError:
        neighbours = [other.name for other in path.parent.glob("*.*")]
    for near in difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.8):
        return f"Did you mean {path.with_name(near)}?"
    return "Name a YAML or JSON file."


def _decode(raw: bytes, path: Path) -> str:
    encoding = next((name for mark, name in _BOMS if raw.startswith(mark)), "utf-8")
    if encoding == "utf-8" and raw[:2].count(0) == 1:  # UTF-16 with no mark
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        return raw.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise SpecError(
            f"{path}:{line}: not valid {encoding.upper()} text. Save the file as UTF-8."
        ) from None


def _json_as_yaml(text: str) -> str:
    """JSON is YAML but for its tabs, and the ``//`` comment lines that editors allow in it."""
    bare = re.sub(r"(?m)^[ \t]*//.*", "", text)
    try:
        json.loads(bare)
    except (ValueError, RecursionError):
        return text
    return bare.replace("\t", " ")


def _syntax_error(error: yaml.MarkedYAMLError, text: str, path: Path) -> SpecError:
    mark = error.problem_mark
    line, found = (mark.line + 1, text[mark.index : mark.index + 1]) if mark else (1, "")
    if found == "\t":
        return SpecError(f"{path}:{line}: a tab is not allowed here in YAML. Use spaces.")
    if found == "`":
        return SpecError(f"{path}:{line}: a backtick is not YAML. Remove any Markdown fence.")
    context = ""
    if error.context and error.context_mark:
        context = f" ({error.context} from line {error.context_mark.line + 1})"
    return SpecError(
        f"{path}:{line}: not valid YAML: {error.problem}{context}. "
        "Check the indentation, and put quotes around text that starts with * or holds ': '."
    )


@dataclass(frozen=True)
class _Value:
    data: object
    lines: dict[KeyPath, int] = field(default_factory=dict)  # of what is inside, from here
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
