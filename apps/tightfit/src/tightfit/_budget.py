"""Reads the spellings of a budget: ``6GiB``, ``1.5e9``, ``50%``, ``min``, ``auto``."""

import difflib
import numbers
import re
import reprlib
import unicodedata
from decimal import Decimal

from tightfit_step import Budget

# A lone letter is binary, as it is for Docker, Slurm and the JVM.
_UNITS = {"b": 1, "byte": 1, "bytes": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,3})?) *(?P<unit>%|[a-z]*)"
)
_GROUPED = re.compile(r"\d{1,3}(?:,\d{3}){2,}")
_SPELLINGS = "a size such as 6GiB or 1.5e9, a share such as 50%, min or auto"

# A larger number without a unit is read as bytes, so that a small model's floor can be passed back
# as it is. If the user meant MiB, the budget is far below the floor, so they still get an error.
_LARGEST_AMBIGUOUS = 1024
_LARGEST_SIZE = 2**63 - 1


def parse_budget(value: object) -> Budget:
    """Reads a budget from text or a number. Raises ``ValueError`` with what to write instead."""
    if isinstance(value, Budget):
        return value
    text = _text(value, _SPELLINGS)
    if text in ("min", "auto"):
        return Budget("min" if text == "min" else "auto")
    number, unit = _quantity(text, value, _SPELLINGS)
    if unit == "%":
        if not 0 < float(number / 100) <= 1:
            raise ValueError(
                f"{value!r} is out of range: a share is above 0% and at most 100% of the peak "
                "with no budget. For the lowest peak, write min."
            )
        return Budget("fraction", float(number / 100))
    size = _size(number, unit, value, shares=True)
    if size == 0:
        raise ValueError(
            f"{value!r} leaves no memory: a budget is at least one byte. "
            "For the lowest peak, write min; for no limit, leave the budget out."
        )
    return Budget("bytes", size)


def parse_total(value: object) -> Budget:
    """Reads a total from text or a number. Raises ``ValueError`` with what to write instead."""
    if isinstance(value, Budget) and value.kind == "total":
        return value
    text = _text(value, "a size such as 24GiB")
    if text in ("min", "auto") or text.endswith("%"):
        raise ValueError(
            f"{reprlib.repr(value)} is not a size. Write a size such as 24GiB, or give this value "
            "as the budget, where auto stands for the whole device."
        )
    if not (size := parse_size(value)):
        raise ValueError(f"{value!r} leaves no memory. Write a size such as 24GiB.")
    return Budget("total", size)


def parse_size(value: object) -> int:
    """Reads a number of bytes, which may be zero. Raises ``ValueError``."""
    expected = "a size such as 2GiB or 1.5e9"
    number, unit = _quantity(_text(value, expected), value, expected)
    return _size(number, unit, value, shares=False)


def _text(value: object, expected: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real | Decimal):
        raise ValueError(f"{reprlib.repr(value)} is not a number or text. Write {expected}.")
    return unicodedata.normalize("NFKC", str(value)).strip().lower()


def _quantity(text: str, value: object, expected: str) -> tuple[Decimal, str]:
    if grouped := _GROUPED.match(text):
        text = grouped[0].replace(",", "") + text[grouped.end() :]
    if match := _QUANTITY.fullmatch(text):
        return Decimal(match["number"]), match["unit"]
    if _QUANTITY.fullmatch(text.replace(",", ".")):
        written = str(value).strip()
        raise ValueError(
            f"{value!r} is ambiguous: a comma may mark decimals or thousands. "
            f"Write {written.replace(',', '.')} or {written.replace(',', '')}."
        )
    raise ValueError(f"{reprlib.repr(value)} cannot be read. Write {expected}.")


def _size(number: Decimal, unit: str, value: object, *, shares: bool) -> int:
    if number < 0:
        raise ValueError(f"{value!r} is negative. Write a size such as 6GiB.")
    if not unit and 0 < number <= _LARGEST_AMBIGUOUS:
        raise ValueError(
            f"{value!r} is ambiguous without a unit. Write {_likely_spellings(number, shares)}."
        )
    if unit and unit not in _UNITS:
        near = difflib.get_close_matches(unit, ("kib", "mib", "gib", "tib"), n=1, cutoff=0.4)
        example = f"{near[0][0].upper()}iB" if near else "GiB"
        raise ValueError(
            f"{value!r} has the unit {unit!r}, which is not one of B, KB, MB, GB, TB, KiB, MiB, "
            f"GiB and TiB. Write, for example, {_plain(number)}{example}."
        )
    size = int(number * _UNITS[unit or "b"])
    if size > _LARGEST_SIZE:
        raise ValueError(f"{reprlib.repr(value)} is over 2**63 bytes. Write a size such as 6GiB.")
    return size


def _likely_spellings(number: Decimal, shares: bool) -> str:
    written = _plain(number)
    if number <= 1:
        likely = [f"{_plain(number * 100)}%", f"{written}GiB"]
    elif number <= 100:
        likely = [f"{written}GiB", f"{written}MiB", f"{written}%"]
    else:
        likely = [f"{written}MiB", f"{written}GiB", f"{written}B"]
    return " or ".join(spelling for spelling in likely if shares or not spelling.endswith("%"))


def _plain(number: Decimal) -> str:
    return format(number.normalize(), "f")
