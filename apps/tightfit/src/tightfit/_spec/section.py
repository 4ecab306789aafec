"""The base of all sections. It accepts loose key spellings, and refuses keys with no effect."""

import difflib
from collections.abc import Mapping
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from tightfit._spec.errors import KeyRefusedError, fold


class Section(BaseModel):
    """A frozen group of settings."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    def unused(self) -> dict[str, str]:
        """Returns each key that has no effect given the other values, with an error message."""
        return {}

    @classmethod
    def homes(cls) -> dict[str, str]:
        """Returns the name of the right section for each key that belongs in another one."""
        return {}

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, data: object) -> object:
        if data is None:
            return {}
        if not isinstance(data, Mapping):
            return data
        folded: dict[str, object] = {}
        causes = {}
        for written, value in data.items():
            key = fold(str(written))
            if key in folded:
                causes[key] = "duplicate key. Keep one of the two."
            elif key not in cls.model_fields:
                causes[key] = cls._unknown(key)
            folded[key] = value
        if causes:
            raise KeyRefusedError(causes)
        return folded

    @classmethod
    def _unknown(cls, key: str) -> str:
        homes = cls.homes()
        if key in homes:
            return f"unknown key here. Move it to {homes[key]}.{key}."
        valid = f"The keys here are {', '.join(cls.model_fields)}."
        for near in difflib.get_close_matches(key, [*cls.model_fields, *homes], n=1):
            name = near if near in cls.model_fields else f"{homes[near]}.{near}"
            return f"unknown key. Did you mean {name!r}? {valid}"
        return f"unknown key. {valid}"

    @model_validator(mode="after")
    def _refuse_unused(self) -> Self:
        causes = {
            key: cause
            for key, cause in self.unused().items()
            if key in self.model_fields_set and getattr(self, key) is not None
        }
        if causes:
            raise KeyRefusedError(causes)
        return self

    @model_serializer(mode="wrap")
    def _omit_unused(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        unused = self.unused()
        return {key: value for key, value in dump(self).items() if key not in unused}
