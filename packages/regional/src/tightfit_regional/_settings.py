"""Checks the Inductor settings that a user gives."""

import difflib
from collections.abc import Mapping
from typing import Any

from tightfit_regional import _torch


def check_keys(configs: Mapping[str, Any], owner: object) -> None:
    if not isinstance(configs, Mapping):
        raise ValueError(
            f"The inductor_configs of {owner} are {configs!r}, but must map settings to values, "
            "as in {'max_autotune': True}."
        )
    unknown = [key for key in configs if key not in _torch.inductor_settings()]
    if unknown:
        known = _torch.inductor_settings()
        near = [match for key in unknown for match in difflib.get_close_matches(str(key), known)]
        hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
        raise ValueError(
            f"Inductor has no setting {' or '.join(map(repr, unknown))}, given in the "
            f"inductor_configs of {owner}.{hint} Use the names of torch._inductor.config."
        )
