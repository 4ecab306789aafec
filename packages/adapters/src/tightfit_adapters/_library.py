"""What an adapter is, and how it states the versions and names that it relies on."""

import importlib.metadata
import inspect
import pkgutil
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from packaging.version import Version

_WARNED: set[str] = set()


@dataclass(frozen=True)
class Library:
    """Another project, or the part of one that an adapter relies on."""

    name: str
    """The name that pip knows it by."""
    module: str
    """The module that a script has imported if it uses this part."""
    tested: tuple[str, str]
    """The lowest and the highest minor version that the tests have run with."""
    needs: tuple[str, ...] = ()
    """Each is `module:attribute`, followed by any local names that the module must mention."""

    def is_usable(self) -> bool:
        """Checks the imported version, and returns False if it is too old to have the names.

        It warns once of a version that was not tested, and raises if a name has been removed.
        """
        package = sys.modules[self.module.partition(".")[0]]
        version = getattr(package, "__version__", None) or importlib.metadata.version(self.name)
        release, (lowest, highest) = Version(version).release[:2], map(Version, self.tested)
        missing = next((need for need in self.needs if not _exists(need)), None)
        tested = " to ".join(dict.fromkeys(self.tested))
        remedy = f'pip install "{self.name}=={highest}.*"'
        if missing and release >= lowest.release:
            raise RuntimeError(
                f"tightfit relies on `{missing}`, which {self.name} {version} does not have. It "
                f"was tested with {self.name} {tested}. Upgrade tightfit, or run {remedy}."
            )
        if not lowest.release <= release <= highest.release and self.name not in _WARNED:
            _WARNED.add(self.name)
            lack = f" It lacks `{missing}`, so steps may be slower or larger." if missing else ""
            warnings.warn(
                f"tightfit was tested with {self.name} {tested}, and this is {version}.{lack} "
                f"For a tested version, run {remedy}.",
                stacklevel=1,
            )
        return not missing


class Adapter:
    """Fits one library's habits to tightfit, for one model. Making an instance attaches it.

    What it patches through `tightfit_step`, with itself as the user, is undone after `detach`.
    """

    library: ClassVar[Library | None] = None
    """It is attached only once the script has imported this."""

    def __init__(self, model: Any) -> None:
        self.model = model

    @staticmethod
    def matches(model: object) -> bool:
        """True if the model may need this adapter. Most are for transformers' models."""
        return bool(pretrained_parts(model))

    def before_call(self, arguments: Mapping[str, Any], is_planned: bool) -> None:
        """Readies the model for a call with these keywords, which `is_planned` under a budget."""

    def detach(self) -> None:
        """Undoes what it has changed in the model."""


def is_from(package: str, value: object) -> bool:
    """True if the value's class, or a base of that, belongs to the package. Nothing is imported."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def pretrained_parts(model: object) -> list[Any]:
    """Returns transformers' `PreTrainedModel`s among a module and its submodules."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return [x for x in modules if any(k.__name__ == "PreTrainedModel" for k in type(x).__mro__)]


def made_by(maker: str, function: Any) -> Iterator[Any]:
    """Yields the function and each one that it wraps, if that was defined inside `maker`."""
    while (plain := getattr(function, "__func__", function)) is not None:
        if hasattr(plain, "__code__") and plain.__code__.co_qualname.startswith(maker + "."):
            yield plain
        function = getattr(plain, "__wrapped__", None)


def _exists(need: str) -> bool:
    path, *names = need.split()
    try:
        pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return all(name in inspect.getsource(sys.modules[path.partition(":")[0]]) for name in names)
