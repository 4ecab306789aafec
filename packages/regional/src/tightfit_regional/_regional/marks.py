"""Records which compiled region a node belongs to, where `torch.fx.traceback.annotate` puts it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule, Node

from tightfit_regional._errors import SettingsError

ANNOTATION = "compile_with_inductor"


@dataclass(frozen=True)
class Mark:
    """A node's region and settings. Each `module` that one pattern matches is its own region."""

    name: Any = None
    module: str | None = None
    configs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def region(self) -> tuple[Any, str | None]:
        return self.name, self.module

    def __str__(self) -> str:
        named = "an unnamed region" if self.name is None else f"region {self.name!r}"
        return f"{named} at {self.module}" if self.module else named


def mark_of(node: Node) -> Mark | None:
    custom = node.meta.get("custom") or {}
    if node.op in ("placeholder", "output") or ANNOTATION not in custom:
        return None
    value = custom[ANNOTATION]
    if not isinstance(value, Mapping):
        return Mark()
    configs = value.get("inductor_configs") or {}
    return Mark(value.get("inductor_region"), value.get("module"), configs)


def set_mark(node: Node, mark: Mark) -> None:
    value = {"inductor_region": mark.name, "module": mark.module, "inductor_configs": mark.configs}
    node.meta["custom"] = {**(node.meta.get("custom") or {}), ANNOTATION: value}


def mark_gradient_sums(graph: GraphModule) -> None:
    """Puts each sum of gradients, which has no forward op, in the region of its last term."""
    position = {node: index for index, node in enumerate(graph.graph.nodes)}
    for node in graph.graph.nodes:
        if node.meta.get("is_gradient_acc") and mark_of(node) is None:
            mark = mark_of(max(node.all_input_nodes, key=position.__getitem__))
            if mark is not None:
                set_mark(node, mark)


def merged(marks: Iterable[Mark]) -> dict[str, Any]:
    """Returns the union of the settings of `marks`, which share a region."""
    configs: dict[str, Any] = {}
    for mark in marks:
        for key, value in mark.configs.items():
            if configs.setdefault(key, value) != value:
                raise SettingsError(
                    f"The inductor_configs of {mark} conflict: {key!r} is both {configs[key]!r} "
                    f"and {value!r}. A region is compiled with one value of each setting; make "
                    "them agree, or give the two parts different region names."
                )
    return configs
