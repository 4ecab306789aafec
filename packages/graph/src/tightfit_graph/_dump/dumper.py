"""Writes graphs to folders from which a new process can run them."""

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.fx import GraphModule, Interpreter

from tightfit_graph import _torch
from tightfit_graph._dump.draw import ORIGIN, draw_graph
from tightfit_graph._dump.inputs import write_metadata, write_values
from tightfit_graph._dump.source import Script

_STEP = "tightfit_dump"

Compile = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]


def dump_graph(graph: GraphModule, folder: str | os.PathLike[str]) -> Path:
    """Writes `graph.py` and `inputs.json` in `folder`, and returns the path of the script."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    script = Script(graph)
    write_metadata(graph, script.constants, folder)
    (folder / "graph.py").write_text(script.text, encoding="utf-8")
    return folder / "graph.py"


@dataclass(frozen=True)
class _Step:
    folder: Path
    joint: GraphModule | None


class Dumper:
    """Dumps and draws the graphs of each traced step in `folder/N/ROLE`, with N never reused.

    With `inputs`, the first call of each graph adds its real inputs. `drawing` is the extension
    of the drawings.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, inputs: bool = False, drawing: str = "dot"
    ) -> None:
        self._folder, self._inputs, self._drawing = Path(folder).absolute(), inputs, drawing
        self._steps: dict[str, _Step] = {}

    def joint(self, joint: GraphModule) -> GraphModule:
        """Dumps a joint graph before it is partitioned. Its forward and backward go beside it."""
        step = _Step(self._claim(), joint)
        self._steps[str(step.folder)] = step
        for node in joint.graph.nodes:
            node.meta.update({ORIGIN: node.name, _STEP: str(step.folder)})
        self._write(joint, step.folder / "joint", None)
        return joint

    def compiler(self, role: str, then: Compile | None = None) -> Compile:
        """Returns a compiler that dumps a graph as `role`, then calls `then` or interprets it."""

        def compile(graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
            step = self._step_of(graph)
            self._write(graph, step.folder / role, graph if role == "backward" else None)
            if step.joint is not None and role == "backward":
                draw_graph(step.joint, self._picture(step.folder / "joint"), backward=graph)
            names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
            compiled = then(graph, examples) if then else _interpreted(graph)
            return _recording(compiled, names, step, role) if self._inputs else compiled

        return compile

    def _step_of(self, graph: GraphModule) -> _Step:
        for node in graph.graph.nodes:
            if node.meta.get(_STEP) in self._steps:
                return self._steps[node.meta[_STEP]]
        return _Step(self._claim(), None)

    def _claim(self) -> Path:
        """Creates the next numbered folder. That is atomic, so processes can share a parent."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            try:
                (self._folder / str(number)).mkdir()
            except FileExistsError:
                continue
            break
        return self._folder / str(number)

    def _write(self, graph: GraphModule, folder: Path, backward: GraphModule | None) -> None:
        dump_graph(graph, folder)
        draw_graph(graph, self._picture(folder), backward=backward)

    def _picture(self, folder: Path) -> Path:
        return folder / f"graph.{self._drawing}"


def _interpreted(graph: GraphModule) -> Callable[..., Any]:
    return _torch.as_boxed(lambda inputs: Interpreter(graph).boxed_run(inputs))


def _recording(
    compiled: Callable[..., Any], names: Sequence[str], step: _Step, role: str
) -> Callable[..., Any]:
    recorded = False

    def record(inputs: list[Any]) -> None:
        nonlocal recorded
        recorded = True
        values = dict(zip(names, inputs, strict=True))
        write_values(values, step.folder / role)
        if step.joint is not None:
            # Forward may have overwritten the primals that backward receives.
            new = {name: values[name] for name in names if role != "backward" or "tangents" in name}
            write_values(new, step.folder / "joint")

    def around(inner: Callable[..., Any]) -> Callable[..., Any]:
        def run(inputs: list[Any]) -> Any:
            if not recorded:
                record(inputs)
            return inner(inputs) if _torch.is_boxed(inner) else inner(*inputs)

        return _torch.as_boxed(run)

    result: Any = around(compiled)
    if with_allocator := getattr(compiled, "with_allocator", None):
        result.with_allocator = lambda allocate: around(with_allocator(allocate))
    return _torch.as_boxed(result)
