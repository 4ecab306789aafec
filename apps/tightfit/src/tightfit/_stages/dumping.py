"""Joins the compilers to the graph package's dumps: `graph.dump`, crashes, and `draw`."""

import copy
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

import tightfit_regional
from tightfit import _torch
from tightfit._spec.model import PipelineSpec, SpecError
from tightfit._stages.build import build_compiler, compiler_options
from tightfit_graph import Dumper, compile_loops, dump_graph
from tightfit_regional import Compiler, SettingsError
from tightfit_remat import BudgetError

_REPRODUCE = '''"""Compiles graph.py as tightfit did when the compiler crashed."""

import runpy
from pathlib import Path

import tightfit_regional

graph = runpy.run_path(str(Path(__file__).with_name("graph.py")))["traced"]()
inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
compiler = tightfit_regional.compiler({name!r}, **{options!r})
with compiler.tracing():
    compiler.compile(graph, inputs, {role!r})
print("The compiler did not crash.")
'''


class DumpingCompiler(Compiler):
    """The spec's compiler, which dumps graphs if the spec asks, and always if it crashes."""

    def __init__(self, spec: PipelineSpec) -> None:
        self._spec, self._inner = spec, build_compiler(spec)
        folder = spec.graph.dump
        self._dumper = None if folder is None else Dumper(folder, inputs=spec.graph.dump_inputs)

    def tracing(self) -> AbstractContextManager[object]:
        return self._inner.tracing()

    def decompositions(self) -> Mapping[Any, Callable[..., Any]]:
        return self._inner.decompositions()

    def prepare(self, joint: GraphModule) -> GraphModule:
        joint = self._inner.prepare(joint)
        return self._dumper.joint(joint) if self._dumper else joint

    def fusion(self, joint: GraphModule) -> Any:
        return self._inner.fusion(joint)

    @property
    def has_timeline(self) -> bool:
        return self._inner.has_timeline

    @property
    def status(self) -> str:
        return self._inner.status

    def warm_up(self) -> None:
        self._inner.warm_up()

    def expect_several_plans(self, joint: GraphModule) -> None:
        self._inner.expect_several_plans(joint)

    def finish(self) -> None:
        self._inner.finish()

    def timeline(self, forward: GraphModule, backward: GraphModule, **step: Any) -> Any:
        with self._reproducing(False, forward=forward, backward=backward):
            return self._inner.timeline(forward, backward, **step)

    def compile(self, graph: GraphModule, inputs: Sequence[Any], role: Any) -> Any:
        compile_graph = partial(self._compile, role=role)
        if self._dumper:
            return self._dumper.compiler(role, compile_graph)(graph, inputs)
        return compile_graph(graph, inputs)

    def compile_loops(self, graph: GraphModule) -> None:
        """Compiles the bodies of the graph's tile loops. The graph's own dump has them already."""

        def compile_body(body: GraphModule, inputs: Sequence[Any]) -> Any:
            with _torch.beside_the_graph():
                return self._compile(body, inputs, "forward")

        compile_loops(graph, compile_body, repr(self._spec.compile))

    def check_patterns(self) -> None:
        """Raises if the step has been traced and one of the spec's regions matched nothing."""
        try:
            self._inner.check_patterns()
        except SettingsError as error:
            raise SpecError(f"compile.regions: {error}") from None

    def _compile(self, graph: GraphModule, inputs: Sequence[Any], role: Any) -> Any:
        with self._reproducing(True, **{role: graph}):
            return self._inner.compile(graph, inputs, role)

    @contextmanager
    def _reproducing(self, may_change: bool, **graphs: GraphModule) -> Iterator[None]:
        # A compiler may have half rewritten its graph by the time that it fails.
        untouched = {
            role: copy.deepcopy(x.graph) if may_change else x.graph for role, x in graphs.items()
        }
        try:
            yield
        except (BudgetError, SettingsError, SpecError, *_torch.DYNAMO_SIGNALS):
            raise
        except Exception as crash:
            try:
                rebuilt = {role: GraphModule(graphs[role], untouched[role]) for role in graphs}
                scripts = " and ".join(map(str, self._write(rebuilt)))
                where = f"To reproduce it, run {scripts}"
            except Exception as failure:  # the crash is what the user must see
                where = f"No reproduction could be written: {failure!r}"
            raise RuntimeError(
                f"The compiler crashed on the {' or '.join(graphs)} graph: "
                f"{type(crash).__name__}: {crash}\n{where}\n"
                "To train meanwhile, put `compiler: eager` in the spec's `compile` section."
            ) from crash

    def _write(self, graphs: Mapping[str, GraphModule]) -> Iterator[Path]:
        parent, name = self._spec.graph.dump, self._spec.compile.compiler
        if parent is not None:
            Path(parent).mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="tightfit-crash-", dir=parent)).absolute()
        for role, graph in graphs.items():
            script = dump_graph(graph, folder / role)
            if isinstance(name, str):  # an object cannot be built again, but its graph can
                options = compiler_options(self._spec)
                options.pop("regions", None)  # the dump has them as annotations
                script = script.with_name("reproduce.py")
                script.write_text(_REPRODUCE.format(name=name, options=options, role=role))
            yield script


class Drawing(Compiler):
    """The `draw` compiler: draws each graph in a numbered folder, and runs ATen kernels."""

    def __init__(self, folder: str = "tightfit-graphs", format: str = "svg") -> None:
        self._dumper = Dumper(folder, drawing=format)

    def prepare(self, joint: GraphModule) -> GraphModule:
        return self._dumper.joint(joint)

    def compile(self, graph: GraphModule, inputs: Sequence[Any], role: Any) -> Any:
        run = partial(tightfit_regional.compiler("eager").compile, role=role)
        return self._dumper.compiler(role, run)(graph, inputs)
