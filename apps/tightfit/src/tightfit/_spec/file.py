"""Reads a YAML or JSON spec file as people save it: in any usual encoding, pasted or typed."""

import codecs
import difflib
import json
import re
from pathlib import Path

import yaml

from tightfit._budget import parse_budget
from tightfit._spec.errors import Origin, SpecError
from tightfit._spec.yaml_reader import parse_yaml

MAX_BYTES = 2**20
"""A thousand times any real spec. A larger file was named by mistake."""

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_PASTED_SPACES = str.maketrans(dict.fromkeys("\u00a0\u2007\u202f", " "))


def read_spec_file(path: Path) -> tuple[object, Origin]:
    """Returns the file's data (``None`` if empty) and each key's line. Raises ``SpecError``."""
    text = _decode(_read(path), path)
    text = re.sub(r"\r\n?", "\n", text).translate(_PASTED_SPACES)
    text = _json_as_yaml(text)
    try:
        return parse_yaml(text, path)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, path) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SpecError(
            f"{path}:{line}: the control character {text[error.position]!r} is not allowed. "
            "Remove it, or check that this is a text file."
        ) from None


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
    """Makes JSON text valid YAML, by removing its tabs and any ``//`` comment lines."""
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
