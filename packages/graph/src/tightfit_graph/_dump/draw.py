"""Draws a graph, with the values that are saved and the ops that are recomputed marked."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._fx import nodes as _nodes

ORIGIN = "tightfit_origin"
"""The meta key for a node's name in the joint graph. A copy of the node may be renamed."""

_COLOURS = {"saved": "#9ecae1", "recomputed": "#fdae6b"}


def draw_graph(
    graph: GraphModule,
    path: str | os.PathLike[str],
    *,
    backward: GraphModule | None = None,
    details: bool = True,
    program: str = "dot",
) -> Path:
    """Draws `graph` in the format of `path`'s extension, or as SVG if the path has none.

    `backward` is the backward graph of the same step, and may be `graph` itself. Its inputs are
    marked as saved, and the forward ops that it runs as recomputed. `details` adds types and source
    lines. Every format but `.dot` needs the Graphviz layout `program`.
    """
    path = Path(path) if Path(path).suffix else Path(path).with_suffix(".svg")
    source = "\n".join(_dot(graph, backward, details)) + "\n"
    if path.suffix in (".dot", ".gv"):
        content = source.encode()
    else:
        content = _render(source, path.suffix[1:], program)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def describe(value: Any) -> str:
    """Returns a traced value's type as text, such as `float32[8, s0]`."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, list | tuple):
        return f"({', '.join(describe(item) or 'None' for item in value)})"
    return str(value) if isinstance(value, _nodes.SCALARS) else ""


def _render(source: str, kind: str, program: str) -> bytes:
    if shutil.which(program) is None:
        raise RuntimeError(
            f"Drawing .{kind} needs Graphviz's {program!r}, which is not on the PATH. Install it "
            "with `apt install graphviz`, `brew install graphviz` or `conda install graphviz`, "
            "or write a .dot file, which needs nothing."
        )
    done = subprocess.run([program, f"-T{kind}"], input=source.encode(), capture_output=True)
    if done.returncode:
        raise RuntimeError(
            f"Graphviz could not draw .{kind}: {done.stderr.decode().strip()}\n"
            "Use a format that it knows, such as .svg, or write a .dot file."
        )
    return done.stdout


def _dot(graph: GraphModule, backward: GraphModule | None, details: bool) -> Iterator[str]:
    marks = _marks(graph, backward)
    yield "digraph {"
    yield '  node [shape=box, style="rounded,filled", fontname="Helvetica", fontsize=10];'
    for node in graph.graph.nodes:
        lines = [node.name, str(node.target) if _torch.is_op(node.target) else _kind(node)]
        if details:
            lines += [describe(_nodes.value(node)), _nodes.source_line(node)]
        lines.append(" and ".join(marks[node]))
        label = json.dumps("\n".join(filter(None, lines)), ensure_ascii=False)  # Quotes it.
        colours = [_COLOURS[mark] for mark in marks[node]]
        plain = "white" if node.op == "call_function" else "#e5e5e5"
        yield f'  "{node.name}" [label={label}, fillcolor="{":".join(colours) or plain}"];'
        for source in node.all_input_nodes:
            yield f'  "{source.name}" -> "{node.name}";'
    yield "}"


def _kind(node: Node) -> str:
    kinds = {"placeholder": "input", "output": "", "get_attr": "attribute"}
    return kinds.get(node.op, _nodes.name(node.target))


def _marks(graph: GraphModule, backward: GraphModule | None) -> dict[Node, list[str]]:
    described = graph.graph.output_node().meta.get("desc") or ()
    results = zip(_nodes.results(graph.graph), described, strict=False)
    saved = {node for node, role in results if type(role).__name__.startswith("SavedForBackward")}
    recomputed = {node for node in graph.graph.nodes if node.meta.get(_nodes.RECOMPUTED)}
    if backward is not None:
        inputs = backward.graph.find_nodes(op="placeholder")
        received = [node for node in inputs if not _nodes.is_tangent(node)]
        saved |= _counterparts(received, graph)
        recomputed |= _counterparts(list(filter(_repeats_forward, backward.graph.nodes)), graph)
    kinds = (("saved", saved), ("recomputed", recomputed))
    return {node: [kind for kind, nodes in kinds if node in nodes] for node in graph.graph.nodes}


def _repeats_forward(node: Node) -> bool:
    if node.op != "call_function" or _nodes.is_view(node):
        return False
    return bool(node.meta.get(_nodes.RECOMPUTED)) or _torch.traced_side(node) == "forward"


def _counterparts(nodes: list[Node], graph: GraphModule) -> set[Node]:
    if nodes and nodes[0].graph is graph.graph:
        return set(nodes)
    names = {node.meta.get(ORIGIN, node.name) for node in nodes}
    return {node for node in graph.graph.nodes if node.meta.get(ORIGIN, node.name) in names}
