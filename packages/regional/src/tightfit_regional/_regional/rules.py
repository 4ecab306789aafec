"""Chooses regions by module path or op name, for a model that has no annotations."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from torch.fx import GraphModule, Node

from tightfit_regional._errors import SettingsError
from tightfit_regional._inductor.settings import check_keys
from tightfit_regional._nodes import nested
from tightfit_regional._regional.marks import Mark, mark_of, merged, set_mark


@dataclass(frozen=True)
class Rule:
    """One entry of `regions`. With both `modules` and `ops`, it picks the ops in the modules."""

    modules: tuple[str, ...]
    ops: tuple[str, ...]
    name: str | None
    inductor_configs: Mapping[str, Any]

    @staticmethod
    def parse(given: Mapping[str, Any], where: str) -> "Rule":
        keys = [key.name for key in fields(Rule)]
        if not isinstance(given, Mapping) or set(given) - set(keys):
            raise SettingsError(
                f"{where} is {given!r}, but must be a mapping with keys from {keys}."
            )
        modules, ops = (_patterns(given.get(key), f"{where}.{key}") for key in ("modules", "ops"))
        if not modules and not ops:
            raise SettingsError(
                f"{where} chooses nothing. Give it modules, such as ['model.layers.*'], or ops, "
                "such as ['softmax']."
            )
        configs = given.get("inductor_configs") or {}
        check_keys(configs, where)
        return Rule(modules, ops, given.get("name"), dict(configs))


class Matcher:
    """Applies rules to the graphs of one step, and remembers which patterns are still unused."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = tuple(rules)
        self._unused = [
            (index, kind, pattern)
            for index, rule in enumerate(rules)
            for kind, patterns in (("module", rule.modules), ("op", rule.ops))
            for pattern in patterns
        ]
        self._seen: dict[tuple[int, str], set[str]] = {}

    def mark(self, graph: GraphModule) -> None:
        """Marks what the rules choose. An annotation wins over a rule, and a rule over the next."""
        if not self._rules:
            return
        nodes = [
            node
            for module in nested(graph)
            for node in module.graph.nodes
            if node.op == "call_function" and not node.meta.get("is_gradient_acc")
        ]
        by_autograd_node: dict[object, Mark | None] = {}
        decided: dict[tuple[tuple[str, ...], frozenset[str]], Mark | None] = {}
        for node in nodes:
            traits = _module_paths(node), _op_names(node)
            if traits not in decided:
                decided[traits] = self._choose(*traits)
            mark, number = decided[traits], node.meta.get("seq_nr")
            if node.meta.get("partitioner_tag") == "is_backward":
                mark = by_autograd_node.get(number) or mark
            elif number is not None:  # later ops with this number need no gradient
                by_autograd_node.setdefault(number, mark)
            if mark is not None and mark_of(node) is None:
                set_mark(node, mark)

    def check(self) -> None:
        """Raises for the patterns that have matched nothing in any graph so far."""
        if self._unused:
            raise SettingsError("\n".join(self._complaint(*unused) for unused in self._unused))

    def _choose(self, paths: Sequence[str], names: frozenset[str]) -> Mark | None:
        marks = []
        for index, rule in enumerate(self._rules):
            module = None
            if rule.modules:
                found = [p for p in paths if self._use(index, "module", rule.modules, _aliases(p))]
                if not found:
                    continue
                module = found[0]
            if not rule.ops or self._use(index, "op", rule.ops, names):
                marks.append(Mark(rule.name, module, rule.inductor_configs))
        if not marks:
            return None
        first = marks[0]
        return Mark(*first.region, merged(mark for mark in marks if mark.region == first.region))

    def _use(self, index: int, kind: str, patterns: Sequence[str], names: Iterable[str]) -> bool:
        self._seen.setdefault((index, kind), set()).update(names)
        hits = {(index, kind, p) for p in patterns if any(fnmatchcase(n, p) for n in names)}
        self._unused = [unused for unused in self._unused if unused not in hits]
        return bool(hits)

    def _complaint(self, index: int, kind: str, pattern: str) -> str:
        seen = sorted(self._seen.get((index, kind), ()))
        near = difflib.get_close_matches(pattern, seen, n=5, cutoff=0.5)
        near = near or difflib.get_close_matches(pattern, seen, n=5, cutoff=0)
        hint = f"Nearest: {', '.join(near)}." if near else f"No {kind} was traced there."
        return (
            f"The {kind} pattern {pattern!r} of regions[{index}] matches nothing in this step. "
            f"{hint} Correct the pattern or remove it."
        )


def _patterns(given: Any, where: str) -> tuple[str, ...]:
    if given is None:
        return ()
    if not isinstance(given, list | tuple) or not all(isinstance(item, str) for item in given):
        raise SettingsError(f"{where} is {given!r}, but must be a list of strings.")
    return tuple(given)


def _op_names(node: Node) -> frozenset[str]:
    """Returns an op's names, such as `addmm`, `aten.addmm`, `aten.addmm.default` and `linear`."""
    names = set()
    if hasattr(node.target, "overloadpacket"):
        packet = str(node.target.overloadpacket)
        names |= {str(node.target), packet, packet.partition(".")[2]}
    elif hasattr(node.target, "namespace"):
        names.add(getattr(node.target, "__name__", ""))
    calls = node.meta.get("fwd_source_fn_stack") or node.meta.get("source_fn_stack")
    if calls:
        function = calls[-1][1]
        names.add(function if isinstance(function, str) else getattr(function, "__name__", ""))
    return frozenset(names - {""})


def _module_paths(node: Node) -> tuple[str, ...]:
    """Returns the paths of the modules around `node`, outermost first, containers included."""
    stack = node.meta.get("fwd_nn_module_stack") or node.meta.get("nn_module_stack") or {}
    paths: dict[str, None] = {}
    for source, _ in stack.values():
        parts = _parts(source)
        paths.update((".".join(parts[: end + 1]), None) for end in range(len(parts)))
    return tuple(paths)


@lru_cache(maxsize=4096)
def _parts(source: str) -> tuple[str, ...]:
    """Splits Dynamo's `L['self']._modules['layers'][0]` into `<self>`, `layers`, `0`."""
    source = re.sub(r"\[slice\([^)]*\)\]|\._modules\b|\bgetattr\(", "", source)
    source, rooted = re.subn(r"^[LG](?=\[)", "", source)
    parts = re.findall(r"[\w-]+", source)
    return (f"<{parts[0]}>", *parts[1:]) if rooted else tuple(parts)


def _aliases(path: str) -> tuple[str, ...]:
    """Returns `path` as `named_modules` spells it, and also with the model's variable in front."""
    if not path.startswith("<"):
        return (path,)
    root, _, rest = path[1:].partition(">")
    spellings = (rest[1:], "" if root == "self" else root + rest)
    return tuple(spelling for spelling in spellings if spelling)
