"""Writes a graph as a Python script that needs torch and nothing of tightfit."""

import inspect
import itertools
import math
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._dump import loader as _dump_loader
from tightfit_graph._dump.draw import describe
from tightfit_graph._fx import draws as _draws
from tightfit_graph._fx import nodes as _nodes
from tightfit_graph._fx.kernels import Launch, launch_of
from tightfit_graph._fx.programs import ADD_PRODUCT, program_of
from tightfit_graph._runs.kernel import run_kernel

_HEAD = '''"""A graph dumped by tightfit. Run this file to run the graph on the inputs beside it.

From Python: `forward(*load_inputs(HERE))` runs it, and `traced()` gives it as an FX graph.
"""

from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import annotate, preserve_node_meta
'''

_TAIL = """
def unavailable(what):
    raise RuntimeError(f"The graph uses {what}, which a script cannot rebuild. Edit it in here.")


def traced():
    mode = "symbolic" if read_metadata(HERE)["symbolic"] else "fake"
    with preserve_node_meta():
        return make_fx(forward, tracing_mode=mode, _allow_non_fake_inputs=True)(*load_inputs(HERE))


HERE = Path(__file__).parent
CONSTANTS = load_constants(HERE)

if __name__ == "__main__":
    for index, result in enumerate(forward(*load_inputs(HERE))):
        if isinstance(result, torch.Tensor):
            result = f"{result.dtype} {tuple(result.shape)} strides {result.stride()}"
        print(f"output {index}: {result}")
"""

_OWN_IMPORT = re.compile(r"^from (tightfit_graph\S+) import (?:\([^)]*\)|.*)\n", re.MULTILINE)
_NAMED = (torch.dtype, torch.layout, torch.memory_format)


class Script:
    """A graph as a script: `text` is the code, and `constants` the tensors that it loads."""

    def __init__(self, graph: GraphModule) -> None:
        self.constants: dict[str, torch.Tensor] = {}
        self._imports: set[str] = set()
        self._functions: list[str] = []
        self._bodies: dict[GraphModule, str] = {}
        self._kernels: dict[str, str] = {}
        self._runs: set[ModuleType] = set()
        self._define("forward", graph)
        imports = "".join(f"import {module}\n" for module in sorted(self._imports))
        modules = [*sorted(self._runs, key=str), _dump_loader]
        copied = dict.fromkeys(text for module in modules for text in _sources(module))
        self.text = "\n\n".join([_HEAD + imports, *self._functions, *copied]) + "\n" + _TAIL

    def _define(self, name: str, graph: GraphModule) -> None:
        nodes = list(graph.graph.nodes)
        last_reader = {source: node for node in nodes for source in node.all_input_nodes}
        parameters = [node for node in nodes if node.op == "placeholder"]
        lines = [f"def {name}(", *(f"    {n.name},{_comment(n)}" for n in parameters), "):"]
        steps = (node for node in nodes if node.op != "placeholder")
        for custom, group in itertools.groupby(steps, lambda node: node.meta.get("custom")):
            indent = " " * (8 if custom else 4)
            if custom:
                lines.append(f"    with annotate({self._literal(custom, in_annotation=True)}):")
            for node in group:
                lines += (indent + line for line in self._statements(node, last_reader))
        self._functions.append("\n".join(lines) + "\n")

    def _statements(self, node: Node, last_reader: dict[Node, Node]) -> Iterator[str]:
        if node.op == "output":
            results = node.args[0]
            if node.graph.owning_module not in self._bodies:
                results = tuple(_torch.tree_leaves([results]))
            yield f"return {self._literal(results)}"
            return
        yield f"{node.name} = {self._expression(node)}{_comment(node)}"
        dead = [source for source in node.all_input_nodes if last_reader[source] is node]
        dead += [] if node.users else [node]
        if dead:
            yield f"del {', '.join(source.name for source in dead)}"

    def _expression(self, node: Node) -> str:
        if node.op == "get_attr":
            return self._literal(_nodes.attribute(node))
        if program := program_of(node):
            self._runs.add(sys.modules[program.run.__module__])
            given = ", ".join(map(self._literal, (program.body, *node.args[1:])))
            return f"{program.run.__name__}({given}, **{self._literal(dict(program.settings))})"
        if launch := launch_of(node):
            return self._launch(launch, node)
        arguments = [self._literal(argument) for argument in node.args]
        arguments += (f"{key}={self._literal(value)}" for key, value in node.kwargs.items())
        if node.op == "call_method":
            return f"{arguments[0]}.{node.target}({', '.join(arguments[1:])})"
        target = _nodes.attribute(node) if node.op == "call_module" else node.target
        return f"{self._literal(target)}({', '.join(arguments)})"

    def _launch(self, launch: Launch, node: Node) -> str:
        self._runs.add(sys.modules[run_kernel.__module__])
        self._imports |= {"triton", "triton.language as tl"}
        if (source := _torch.triton_source(launch.function)) not in self._kernels:
            name = self._kernels[source] = f"triton_kernel_{len(self._kernels)}"
            wrapped = f"torch.library.wrap_triton({launch.function.fn.__name__})"
            self._imports.add("torch")
            self._functions.append(f"{source}\n\n{name} = {wrapped}\n")
        given = ", ".join(map(self._literal, node.args[1:]))
        settings = self._literal(dict(launch.untuned_settings))
        return f"run_kernel({self._kernels[source]}, {given}, **{settings})"

    def _literal(self, value: Any, in_annotation: bool = False) -> str:
        if isinstance(value, Node):
            return value.name
        if isinstance(value, list | tuple):
            items = [self._literal(item, in_annotation) for item in value]
            if isinstance(value, list):
                return f"[{', '.join(items)}]"
            return f"({', '.join(items)}{',' * (len(items) == 1)})"
        if isinstance(value, dict):
            pairs = (f"{key!r}: {self._literal(v, in_annotation)}" for key, v in value.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float({str(value)!r})"
        if value is None or type(value) in (bool, int, float, complex, str, *_NAMED):
            return repr(value)
        if type(value).__module__ == "triton.language.core":  # A dtype or a `constexpr`.
            is_dtype = type(value).__name__ == "dtype"
            return repr(value) if is_dtype else self._literal(value.value, in_annotation)
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        if isinstance(value, torch.Tensor):
            name = f"constant_{len(self.constants)}"
            self.constants[name] = value
            return f"CONSTANTS[{name!r}]"
        if isinstance(value, GraphModule):
            if value not in self._bodies:
                self._bodies[value] = f"subgraph_{len(self._bodies)}_of_forward"
                self._define(self._bodies[value], value)
            return self._bodies[value]
        if path := self._path(value):
            return path
        return repr(repr(value)) if in_annotation else f"unavailable({repr(value)!r})"

    def _path(self, target: Any) -> str | None:
        """Returns the dotted name by which a new process reaches an op or a function, or None."""
        if target is ADD_PRODUCT:  # The script already includes it, with the loop's module.
            return "add_product"
        if _torch.is_op(target):
            self._import(_torch.defining_module(target))
            return f"torch.ops.{target}"
        if getattr(target, "namespace", None) == "higher_order":
            target = _draws.TORCHS_OWN.get(target, target)
            self._import(type(target).__module__)
            return f"torch.ops.higher_order.{target.name()}"
        module, name = getattr(target, "__module__", None), getattr(target, "__name__", "")
        module = "operator" if module == "_operator" else module
        if getattr(sys.modules.get(module or ""), name, None) is target and self._import(module):
            return f"{module}.{name}"
        return None

    def _import(self, module: str | None) -> bool:
        if module is None or module == "__main__":
            return False
        self._imports.add(module)
        return True


def _sources(module: ModuleType) -> Iterator[str]:
    """Yields the source of each tightfit module that `module` imports, and then its own."""
    text = inspect.getsource(module).split('"""', 2)[2].lstrip()
    for name in _OWN_IMPORT.findall(text):
        yield from _sources(sys.modules[name])
    yield _OWN_IMPORT.sub("", text)


def _comment(node: Node) -> str:
    source = _nodes.source_line(node) if node.op != "placeholder" else ""
    notes = [describe(_nodes.value(node)), source]
    notes += ["recomputed"] if node.meta.get(_nodes.RECOMPUTED) else []
    return f"  # {', '.join(filter(None, notes))}" if any(notes) else ""
