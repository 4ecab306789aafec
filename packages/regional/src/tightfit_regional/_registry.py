"""Finds a compiler by name."""

import difflib
import inspect
from importlib.metadata import entry_points
from typing import Any

from tightfit_regional._compiler import Compiler
from tightfit_regional._errors import SettingsError

GROUP = "tightfit.compilers"


def compiler(name: str, **options: Any) -> Compiler:
    """Returns the compiler registered as `name` in the entry-point group `tightfit.compilers`."""
    known = {point.name: point for point in entry_points(group=GROUP)}
    if name not in known:
        near = difflib.get_close_matches(name, known)
        hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
        raise SettingsError(
            f"There is no compiler named {name!r}.{hint} Use one of {', '.join(sorted(known))}, "
            f"or install a package that adds yours to the entry-point group {GROUP!r}."
        )
    build = known[name].load()
    signature = inspect.signature(build)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise SettingsError(
            f"The options of the compiler {name!r} are wrong: {error}. "
            f"It takes {', '.join(signature.parameters) or 'no options'}."
        ) from None
    made: Compiler = build(**options)
    return made
