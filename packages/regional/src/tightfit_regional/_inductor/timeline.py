"""The memory that Inductor's generated code holds, kernel by kernel.

This module follows the assignments and `del` statements of the generated `call` functions, so
fusion, reuse, layout copies and padding are all counted as they will happen.
"""

import ast
import math
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.weak import WeakIdKeyDictionary

from tightfit_regional import _torch
from tightfit_regional._compiler import BOUNDARY, UNREAD, Role, Workspace
from tightfit_regional._inductor import generated as code
from tightfit_regional._inductor.generated import Generated
from tightfit_regional._nodes import is_size, is_view, leaves
from tightfit_regional._pieces.outline import hand_over
from tightfit_regional._segments.split import HANDOVERS, Segment, split


@dataclass(frozen=True)
class PiecewiseGraph:
    """A graph that runs node by node, with Inductor's code for the nodes that call a piece."""

    graph: GraphModule
    pieces: dict[Node, Generated] = field(default_factory=dict)


Code = Generated | PiecewiseGraph
Generate = Callable[[GraphModule, Sequence[Any], Role], Code]

_CUDA = torch.device("cuda")
_CUDA_BLOCK = 512
"""Torch's CUDA allocator rounds every request up to a multiple of this."""
_PASS_THROUGH = ("reinterpret_tensor", "copy_misaligned", "copy_if_misaligned")
_RESTRIDED = WeakIdKeyDictionary()
"""By Inductor's buffer. A plan is followed again at each new size, and symbolic fakes are slow."""


@dataclass(eq=False)
class _Block:
    bytes: int
    holders: int = 0


Blocks = frozenset[_Block]
"""The allocations that one value keeps alive."""


def union(blocks: Any) -> Blocks:
    """Returns all the blocks in some nested lists of `Blocks`."""
    return Blocks().union(*leaves(blocks))


def step_timeline(
    forward: GraphModule,
    backward: GraphModule,
    num_fwd_outputs: int,
    generate: Generate,
    sizes: Mapping[str, int],
    workspace: Workspace,
) -> list[tuple[str, int]]:
    """Returns the bytes held during each kernel of a step, and last those held after backward."""
    memory = Memory(sizes, workspace)
    inputs = [_value(node) for node in forward.graph.find_nodes(op="placeholder")]
    generated = generate(forward, inputs, "forward")
    lowered = None if isinstance(generated, PiecewiseGraph) else generated[1]
    returned = memory.follow(generated, [frozenset()] * len(inputs))
    results = list(forward.graph.output_node().args[0])  # type: ignore[arg-type]
    returned = returned or [frozenset()] * len(results)
    memory.bind("the outputs", union(returned[:num_fwd_outputs]))
    memory.samples.append((BOUNDARY, memory.total + _only_saved(returned, num_fwd_outputs)))

    saved = [i for i in range(num_fwd_outputs, len(results)) if _is_tensor(results[i])]
    inputs, received = [], []
    for node in backward.graph.find_nodes(op="placeholder"):
        value, blocks = _value(node), Blocks()
        if _is_tensor(node) and saved:
            blocks = returned[position := saved.pop(0)]
            value = _restrided(value, lowered.graph_outputs[position]) if lowered else value
        elif _is_tensor(node):
            blocks = frozenset([memory.block(value.numel(), value.dtype, value.device)])
            memory.bind(f"the incoming {node.name}", blocks)
        inputs.append(value)
        received.append(blocks)
    if HANDOVERS in backward.graph.output_node().meta:
        segments = split(backward, inputs, lambda part, given: generate(part, given, "backward"))
        _follow_segments(memory, segments, received)
    else:
        gradients = memory.follow(generate(backward, inputs, "backward"), received)
        memory.bind("the gradients", union(gradients))
    for line in memory.unread:
        warnings.warn(
            f"tightfit cannot tell what this statement of Inductor's holds: `{line[:200]}`. The "
            "peak is taken to be the larger of the simulated one and that of the other statements.",
            stacklevel=1,
        )
    return [*memory.samples, ("", memory.total)]


def _only_saved(returned: Sequence[Blocks], outputs: int) -> int:
    """Returns the bytes that the forward saves, and does not return to its caller."""
    return sum(block.bytes for block in union(returned[outputs:]) - union(returned[:outputs]))


def _follow_segments(
    memory: "Memory", segments: list[Segment[Code]], received: list[Blocks]
) -> None:
    slots = dict(enumerate(received))

    def keep(wanted: Iterable[int]) -> None:
        memory.bind("the slots", Blocks().union(*(slots.get(slot, ()) for slot in wanted)))

    for segment in segments:
        if segment.built is not None:
            keep(segment.needed)
            made = memory.follow(segment.built, [slots[slot] for slot in segment.reads])
            slots |= zip(segment.makes, made or repeat(Blocks()), strict=False)
        keep(segment.needed)
        memory.samples.append(("", memory.total + segment.workspace))
        for position, slot in segment.handed.items():
            if position not in segment.dropped or segment is segments[-1]:
                memory.bind(f"gradient {position}", slots[slot])


class Memory:
    """Counts the bytes that are held while graphs and generated code run, without running them."""

    def __init__(self, sizes: Mapping[str, int], workspace: Workspace) -> None:
        self.total = 0
        self.samples: list[tuple[str, int]] = []
        """The bytes held during each kernel, with the name of its node if that is known."""
        self.unread: list[str] = []
        """The statements whose effect on memory is unknown."""
        self.held: dict[Node, Any] = {}
        """The blocks behind each node of the last graph that was followed node by node."""
        self._sizes, self._workspace = sizes, workspace
        self._largest = max(sizes.values(), default=1)  # For a symbol that Inductor introduced.
        self._names: dict[str, Blocks] = {}
        self._integers: dict[Any, int] = {}
        self._scratch: dict[str, tuple[int, torch.dtype]] = {}

    def bind(self, name: str, blocks: Blocks) -> None:
        """Makes `name` hold `blocks`, and frees the blocks that only its old value held."""
        for block in blocks:
            self.total += 0 if block.holders else block.bytes
            block.holders += 1
        for block in self._names.pop(name, ()):
            block.holders -= 1
            self.total -= 0 if block.holders else block.bytes
        self._names[name] = blocks

    def block(self, elements: Any, dtype: torch.dtype, device: torch.device) -> _Block:
        size = self._integer(elements) * dtype.itemsize
        return _Block(
            math.ceil(size / _CUDA_BLOCK) * _CUDA_BLOCK if device.type == "cuda" else size
        )

    def allocate(self, value: Any) -> Any:
        """Returns new blocks for a traced value, in a list if the value has several parts."""
        if isinstance(value, list | tuple):
            return list(map(self.allocate, value))
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return Blocks()
        return Blocks([self.block(value.untyped_storage().nbytes(), torch.uint8, value.device)])

    def follow(self, generated: Code, inputs: Sequence[Blocks]) -> list[Blocks]:
        """Samples the memory of one graph's run, and returns the blocks behind each result."""
        if not isinstance(generated, PiecewiseGraph):
            return self._run(*generated, inputs)
        graph = generated.graph.graph
        held: dict[Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        self.held = held
        for node, blocks in held.items():
            self.bind(f"%{node}", blocks if node.users else Blocks())
        last = {source: node for node in graph.nodes for source in node.all_input_nodes}
        for node in (node for node in graph.nodes if node.op == "call_function"):
            sources = node.all_input_nodes
            if node in generated.pieces:  # A piece empties the list that it is given.
                self.bind(f"%{sources[0]}", Blocks())
                held[node] = self._run(*generated.pieces[node], held[sources[0]])
            else:
                held[node] = self._made_by(node, held)
            self.bind(f"%{node}", union(held[node]))
            if "val" in node.meta and not (is_view(node) or is_size(node)):
                args, kwargs = map_arg((node.args, node.kwargs), _value)
                self.samples.append((node.name, self.total + self._workspace(node, args, kwargs)))
            for each in (each for each in (*sources, node) if last.get(each, node) is node):
                self.bind(f"%{each}", Blocks())
        for node in (output := graph.output_node()).all_input_nodes:
            self.bind(f"%{node}", Blocks())
        return [held.get(result, Blocks()) for result in leaves(output.args[0])]

    def _made_by(self, node: Node, held: Mapping[Node, Any]) -> Any:
        """Returns the blocks behind an uncompiled op's result, in a list if it is a tuple."""

        def behind(source: Any) -> Any:
            return held.get(source, Blocks()) if isinstance(source, Node) else Blocks()

        if node.target is hand_over:
            return list(map(behind, node.args))
        if node.target is operator.getitem and isinstance(parts := behind(node.args[0]), list):
            return parts[node.args[1]] if parts else Blocks()  # type: ignore[index]
        if is_view(node) or _torch.returns_only_aliases(node.target):
            return behind(node.args[0])
        return self.allocate(_value(node))

    def _run(self, source: str, lowered: Any, inputs: Sequence[Blocks]) -> list[Blocks]:
        """Follows one generated `call` function, and returns the blocks behind each result."""
        if not source:
            return []
        self._lowered = lowered
        self._parts: dict[str, dict[str, Any]] = {}
        self._unpacked: dict[str, Blocks] = {}
        self._writers: dict[str, Any] = {}
        for operation in lowered.operations:
            if isinstance(operation, _torch.ir().MultiOutput):
                whole = operation.inputs[0].get_name()
                self._parts.setdefault(whole, {})[operation.get_name()] = operation
            elif isinstance(operation, _torch.ir().ExternKernel):
                for writer in operation, *operation.mutation_outputs:  # The latter: custom ops.
                    self._writers.update(dict.fromkeys(writer.get_mutation_names(), operation))
        outer, self._names = self._names, {}  # Each function has names of its own.
        returned = []
        for statement in code.statements(source):
            match statement:
                case code.Receive(names):
                    for name, blocks in zip(names, inputs, strict=True):
                        self.bind(name, blocks)
                case code.Assign(name, value):
                    self._assign(name, value)
                case code.Launch(call):
                    self._sample(self._writer(call))
                case code.Delete(names):
                    for name in names:
                        self.bind(name, frozenset())
                case code.Return(results):
                    returned = [self._behind(result) for result in results]
                case code.Unread(line):
                    self._skip(line)
        for name in list(self._names):
            self.bind(name, frozenset())
        self._names = outer
        return returned

    def _skip(self, line: str) -> None:
        self.samples.append((UNREAD, self.total))
        self.unread.append(line)

    def _writer(self, call: ast.Call) -> Any:
        """Returns Inductor's node for the library op that `call` runs, or None."""
        if outs := [word.value for word in call.keywords if word.arg == "out"]:
            return self._lowered.name_to_buffer.get(next(_buffers(outs[0]), ""))
        if call.args and code.callee(call).startswith(("aten.", "torch.ops.")):
            return self._writers.get(next(_buffers(call.args[0]), ""))
        return None

    def _assign(self, name: str, value: ast.expr) -> None:
        buffer, called = self._lowered.name_to_buffer.get(name), code.callee(value)
        if name in self._unpacked:
            self.bind(name, self._unpacked[name])
        elif called in _PASS_THROUGH or (not called and name not in self._parts):
            self.bind(name, self._behind(value))
            if isinstance(value, ast.Name) and value.id in self._scratch:
                self._scratch[name] = self._scratch[value.id]
        elif buffer is None and called == "empty_strided_cuda":
            self._allocate_scratch(name, value)
        elif buffer is None:
            if name.startswith(("buf", "workspace")):  # Any other name is a size or a stream.
                self._skip(f"{name} = {ast.unparse(value)}")
        elif "empty" in called:
            self.bind(name, self._blocks_for(buffer))
        elif (scratch := called.partition("[")[0]) in self._scratch:
            self.bind(name, self._blocks_for(buffer))
            self._finish_reduction(scratch, value)
        else:
            self._call_library(name, buffer, value)

    def _call_library(self, name: str, buffer: Any, value: ast.expr) -> None:
        aliased = Blocks().union(
            *(self._names.get(other, ()) for other in buffer.get_inputs_that_alias_output())
        )
        parts = self._parts.get(name, {name: buffer})
        is_new = not _torch.returns_only_aliases(getattr(buffer, "op_overload", None))
        made = {
            part: self._blocks_for(each) | aliased if is_new else aliased
            for part, each in parts.items()
        }
        self._unpacked |= made
        self.bind(name, Blocks().union(*made.values()))
        self._sample(buffer)
        for list_name in (other for other in _buffers(value) if other.endswith("_args")):
            self.bind(list_name, frozenset())  # A subgraph empties the list that it is given.

    def _allocate_scratch(self, name: str, allocation: Any) -> None:
        """Counts a Triton kernel's workspace, which Inductor does not list among its buffers."""
        shape, _, dtype = map(self._evaluate, allocation.args)
        self._scratch[name] = math.prod(shape), dtype
        self.bind(name, frozenset([self.block(*self._scratch[name], _CUDA)]))

    def _finish_reduction(self, scratch: str, value: ast.expr) -> None:
        """Counts ATen's workspace for summing the partial results in `scratch`."""
        elements, dtype = self._scratch[scratch]
        with _torch.new_fake_mode():
            partial = torch.empty(elements, dtype=dtype, device=_CUDA)
            graph = make_fx(lambda tensor: self._evaluate(value, **{scratch: tensor}))(partial)
        for node in graph.graph.nodes:
            if node.op == "call_function" and not is_view(node):
                args, kwargs = map_arg((node.args, node.kwargs), _value)
                self.samples.append(("", self.total + self._workspace(node, args, kwargs)))

    def _evaluate(self, expression: ast.expr, **tensors: torch.Tensor) -> Any:
        symbols = (name for name in code.names_in(expression) if re.fullmatch(r"(s|u|ps)\d+", name))
        sizes = {name: self._sizes.get(name, self._largest) for name in symbols}
        return eval(ast.unparse(expression), {"math": math, "torch": torch, **sizes, **tensors})

    def _blocks_for(self, buffer: Any) -> Blocks:
        if not isinstance(buffer.get_output_spec(), _torch.ir().Layout):
            return frozenset()
        elements = self._lowered.get_allocation_storage_size(buffer)
        return frozenset([self.block(elements, buffer.get_dtype(), buffer.get_device())])

    def _behind(self, expression: ast.expr) -> Blocks:
        if isinstance(expression, ast.Subscript) and isinstance(expression.value, ast.Call):
            return frozenset()  # A size or a stride.
        return Blocks().union(*(self._names.get(name, ()) for name in _buffers(expression)))

    def _sample(self, operation: Any) -> None:
        node = getattr(operation, "fx_node", None)
        if node is None:
            self.samples.append(("", self.total))
            return
        actual = list(operation.inputs)

        def as_passed(argument: Node) -> Any:
            value = _value(argument)
            if _is_tensor(argument) and actual and isinstance(actual[0], _torch.ir().IRNode):
                return _restrided(value, actual.pop(0))
            return value

        args, kwargs = map_arg((node.args, node.kwargs), as_passed)
        self.samples.append((node.name, self.total + self._workspace(node, args, kwargs)))

    def _integer(self, size: Any) -> int:
        size = size.node.expr if isinstance(size, torch.SymInt) else size
        if isinstance(size, int):
            return size
        if size not in self._integers:
            values = {s: self._sizes.get(s.name, self._largest) for s in size.free_symbols}
            self._integers[size] = int(
                size.xreplace({s: sympy.Integer(n) for s, n in values.items()})
            )
        return self._integers[size]


def _buffers(expression: ast.AST) -> Iterator[str]:
    return (name for name in code.names_in(expression) if name not in _PASS_THROUGH)


def _value(node: Node) -> Any:
    return node.meta.get("val")


def _is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and isinstance(_value(node), torch.Tensor)


def _restrided(fake: Any, buffer: Any) -> Any:
    """Returns `fake` with the strides that Inductor chose for `buffer`, if their shapes agree."""
    known = _RESTRIDED.setdefault(buffer, {})
    if fake not in known:
        known[fake] = _with_strides_of(buffer, fake)
    return known[fake]


def _with_strides_of(buffer: Any, fake: Any) -> Any:
    strides = buffer.maybe_get_stride() if buffer.has_tensor_output() else None
    shape = [side.node.expr if isinstance(side, torch.SymInt) else side for side in fake.shape]
    if strides is None or list(buffer.get_size()) != shape:
        return fake
    env = fake.fake_mode.shape_env
    steps = [
        int(step) if getattr(step, "is_number", True) else env.create_symintnode(step, hint=None)
        for step in strides
    ]
    with fake.fake_mode:
        return torch.empty_strided(fake.shape, steps, dtype=fake.dtype, device=fake.device)
