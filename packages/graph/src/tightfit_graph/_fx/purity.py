"""Checks that a custom op repeats its result and has no side effect, by reading its source.

Running the op to find out would advance any generator or counter of its own, and would reveal
neither an effect nor a result that changes rarely. So the code must be *plain*: it uses only its
arguments, torch's tensor functions and other plain code, and writes only to tensors that it
creates. Code that this module does not understand is not plain.
"""

import ast
import builtins
import inspect
import re
import textwrap
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch

from tightfit_graph import _torch

_TRUSTED = frozenset(
    {"aten", "prims", "inductor", "mkl", "mkldnn", "onednn", "quantized", "_quantized"}
    | {"quantized_decomposed", "torch_attn", "bitsandbytes"}
)
"""Namespaces whose kernels are native code, and are known to obey their schemas."""
_PLAIN_MODULES = re.compile(
    r"math|torch\.(nn\.functional|linalg|fft|special)|numpy(\.linalg|\.fft)?"
)
_PLAIN_NAMES = re.compile(
    r"builtins\.(abs|all|any|bool|dict|divmod|enumerate|float|int|isinstance|len|list|max|min|pow"
    r"|range|reversed|round|slice|sorted|str|sum|tuple|zip|[A-Z]\w*Error)"
    r"|torch\.(Tensor|Size|Generator|device|finfo|iinfo|no_grad|einsum|split|norm|tensordot|inf"
    r"|nan|pi|e|contiguous_format|channels_last)|triton\.(cdiv|next_power_of_2)"
)
_UNSAFE_WORDS = re.compile(
    r"__\w+__|seed|backward|grad|random|ctypes\w*|(.*_)?(to|from)_?file|dump|(save|load|genfrom).*"
    r"|memmap|set_?(err|print|buf|item|_).*|(un)?typed_storage|storage|(f|gi|tb)_.*|testing|lib"
    r"|use_deterministic.*|(.*_)?batch_norm|instance_norm|embedding(_bag)?|copyto|put\w*|place"
    r"|\w*data_ptr|_version"
)
"""Attributes that reach state beyond the arguments' values, or may write without saying so."""
_WRITERS = re.compile(r"\w+[^_]_|fill|resize|partition|append|extend|insert|pop|update|clear")
_MAKERS = re.compile(
    r"(new_)?(empty|zeros|ones|full|rand|randn)(_like|_strided)?|clone|copy|arange|cat|stack|mm"
    r"|matmul|linear"
)
_STATEMENTS = (
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return, ast.Delete, ast.Pass),
    *(ast.If, ast.For, ast.While, ast.Break, ast.Continue, ast.With, ast.Assert, ast.Raise),
)
_GENERATORS = re.compile(
    r"torch(\._C)?\.Generator|random\.Random|numpy\.random\..*\.(Generator|RandomState)"
)
_FOUND: dict[Any, list[Callable[[], Any]]] = {}
"""For each op that has been read, a way to look up each generator that its code names."""


def is_pure(op: Any) -> bool:
    """True if the op's code is plain. It may draw from torch's generator or `generators_of(op)`."""
    reader = _Reader()
    is_plain = reader.is_plain(op)
    _FOUND[op] = list(reader.generators.values())
    return is_plain


def generators_of(op: Any) -> list[Any]:
    """Returns the generators that the op's code names, including NumPy's and Python's own."""
    if op not in _FOUND:
        is_pure(op)
    return [find() for find in _FOUND[op]]


class _Reader:
    def __init__(self) -> None:
        self._seen: set[int] = set()
        self.generators: dict[Any, Callable[[], Any]] = {}

    def is_plain(self, value: Any) -> bool:
        if id(value) in self._seen or isinstance(value, torch.dtype):
            return True
        self._seen.add(id(value))
        if (ops := _torch.overloads(value)) is not None:
            return all(map(self._is_plain_op, ops))
        return isinstance(value, FunctionType) and self._is_plain_function(value)

    def _is_plain_op(self, op: Any) -> bool:
        if op.namespace in _TRUSTED:
            return not _torch.is_mutable(op)
        kernels = _torch.python_kernels(op)
        return bool(kernels) and all(map(self.is_plain, kernels))

    def _is_plain_function(self, function: FunctionType) -> bool:
        code = function.__code__
        try:  # Given the function, `getsource` would skip its decorators' wrappers.
            tree = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
            scope = _scope(function)
        except (OSError, SyntaxError, ValueError):
            return False
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if not isinstance(tree, ast.FunctionDef) or not all(map(_is_literal, defaults)):
            return False
        body = [node for statement in tree.body for node in ast.walk(statement)]
        own = {*code.co_varnames, *code.co_cellvars}
        inner = {n.id for n in body if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        inner |= {node.arg for node in body if isinstance(node, ast.arg)}
        # A comprehension's variable may hide a global, which is then read all the same.
        own |= inner - scope.keys()
        return (
            all(isinstance(node, _STATEMENTS) for node in body if isinstance(node, ast.stmt))
            and all(self._is_plain_name(path, function) for path in _paths(body, own))
            and _writes_only_its_own(body, own - {each.arg for each in _parameters(tree)})
        )

    def _is_plain_name(self, path: list[str], function: FunctionType) -> bool:
        """True if a dotted name, as `_paths` yields it, refers to something plain."""
        first, *rest = path
        is_safe = not any(map(_UNSAFE_WORDS.fullmatch, rest))
        if not first:
            return is_safe
        value = _scope(function).get(first)
        if _is_generator(value):  # The script may bind its name to a new one.
            self.generators[function, first] = lambda: _scope(function)[first]
            return all(map(_is_draw, rest))
        module = "builtins" if value is vars(builtins).get(first) else _home(value, first)
        name = first
        while isinstance(value, ModuleType) and rest:
            module, name = value.__name__, rest.pop(0)
            value = getattr(value, name, None)
        if _is_generator(hidden := getattr(value, "__self__", None)):  # As `numpy.random.rand` has.
            self.generators[hidden] = lambda: hidden
            is_global = module.partition(".")[0] in ("numpy", "random")
            return is_global and all(map(_is_draw, (name, *rest)))
        if not is_safe or _UNSAFE_WORDS.fullmatch(name) or _WRITERS.fullmatch(name):
            return False
        if _torch.overloads(value) is not None or isinstance(value, ModuleType):
            return self.is_plain(value)
        is_listed = _PLAIN_MODULES.fullmatch(module) or _PLAIN_NAMES.fullmatch(f"{module}.{name}")
        if is_listed or _torch.is_tensor_function(value):
            return True
        return not rest and self.is_plain(value)


def _scope(function: FunctionType) -> Mapping[str, Any]:
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    near = dict(zip(function.__code__.co_freevars, cells, strict=True))
    return ChainMap(near, function.__globals__, vars(builtins))


def _is_generator(value: Any) -> bool:
    return bool(_GENERATORS.fullmatch(f"{type(value).__module__}.{type(value).__name__}"))


def _is_draw(method: str) -> bool:
    return not re.search("seed|state|shuffle|spawn|bit_generator|__", method)


def _home(value: Any, name: str) -> str:
    """Returns the module that a function was imported from, unless it was renamed."""
    return getattr(value, "__module__", "") if getattr(value, "__name__", "") == name else ""


def _paths(body: list[ast.AST], own: set[str]) -> Iterator[list[str]]:
    """Yields each whole dotted name as its parts. The first is empty unless it is a global name."""
    inside = {id(node.value) for node in body if isinstance(node, ast.Attribute)}
    for node in body:
        if isinstance(node, ast.Attribute | ast.Name) and id(node) not in inside:
            attributes: list[str] = []
            start: ast.AST = node
            while isinstance(start, ast.Attribute):
                attributes.insert(0, start.attr)
                start = start.value
            is_outer = isinstance(start, ast.Name) and start.id not in own
            yield [start.id if isinstance(start, ast.Name) and is_outer else "", *attributes]


def _writes_only_its_own(body: list[ast.AST], variables: set[str]) -> bool:
    """True if every write is to a variable that only ever holds values that the code created."""
    made = {id(target) for node in body for target in _given_new(node)}
    stores = (n for n in body if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    fresh = variables - {node.id for node in stores if id(node) not in made}
    for target in (target for node in body for target in _written(node)):
        while not _is_new(target) and isinstance(target, ast.Subscript | ast.Attribute | ast.Call):
            target = target.func if isinstance(target, ast.Call) else target.value
        if not (target.id in fresh if isinstance(target, ast.Name) else _is_new(target)):
            return False
    return True


def _given_new(node: ast.AST) -> list[ast.expr]:
    """Returns the targets to which a statement assigns a new value, which aliases no argument."""
    match node:
        case ast.AugAssign(target):
            return [target]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return [each for each, value in zip(targets, values, strict=False) if _is_new(value)]
        case ast.Assign(targets, value) if _is_new(value):
            return targets
    return []


def _written(node: ast.AST) -> Iterator[ast.expr]:
    match node:
        case ast.AugAssign(target) | ast.keyword("out", target):
            yield target
        case ast.Subscript(target, ctx=ctx) | ast.Attribute(target, ctx=ctx) if not isinstance(
            ctx, ast.Load
        ):
            yield target
        case ast.Attribute(target, name) if _WRITERS.fullmatch(name):
            yield target
        case ast.keyword("inplace" | None):  # No variable has this name, so it is refused.
            yield ast.Name("")


def _is_new(value: ast.AST) -> bool:
    match value:
        case ast.Call(ast.Attribute(attr=name)):
            return bool(_MAKERS.fullmatch(name))
        case ast.List(items):
            return not items
    return isinstance(value, ast.BinOp | ast.Constant)


def _parameters(function: ast.FunctionDef) -> list[ast.arg]:
    return [node for node in ast.walk(function.args) if isinstance(node, ast.arg)]


def _is_literal(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str | torch.dtype | torch.device)
