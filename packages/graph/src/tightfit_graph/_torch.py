"""Every private torch name that this package uses."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from types import MappingProxyType
from typing import Any, Literal

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._functorch._aot_autograd import descriptors
from torch._higher_order_ops import triton_kernel_wrap
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._prims import rng_prims
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx._lazy_graph_module import _make_graph_module
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental._backward_state import BackwardState
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils.checkpoint import CheckpointPolicy

__all__ = ["BackwardState", "TorchDispatchMode", "tree_leaves", "tree_map"]

UNCHECKED = "saved_tensor_with_no_vc_check"

convert_element_type = torch.ops.prims.convert_element_type.default
iota = torch.ops.prims.iota.default
to_copy = torch.ops.aten._to_copy.default
run_and_save_rng_state = rng_prims.run_and_save_rng_state
run_with_rng_state = rng_prims.run_with_rng_state
graphsafe_run_with_rng_state = rng_prims.graphsafe_run_with_rng_state
triton_launch = triton_kernel_wrap.triton_kernel_wrapper_functional
without_autocast: Any = torch._C._DisableAutocast
real_tensors: Any = unset_fake_temporarily
"""A context in which real tensors can be used although a graph is being traced."""


def is_op(target: Any) -> bool:
    return isinstance(target, OpOverload)


def tags(node: Node) -> Sequence[torch.Tag]:
    return getattr(node.target, "tags", ())


def arguments(node: Node) -> dict[str, Any]:
    """Returns an op's arguments by name, defaults included."""
    return named_arguments(node.target, node.args, node.kwargs)


def named_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = _defaults(op)
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


@cache
def _defaults(op: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def as_call(op: Any, named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The inverse of `named_arguments`."""
    declared = op._schema.arguments
    args = [named[argument.name] for argument in declared if not argument.kwarg_only]
    keywords = [a for a in declared if a.kwarg_only and named[a.name] != a.default_value]
    return args, {argument.name: named[argument.name] for argument in keywords}


def written(node: Node) -> list[Node]:
    """Returns the arguments that the op mutates."""
    if not is_op(node.target) or not _written_names(node.target):
        return []
    changed = written_values(node.target, node.args, node.kwargs)
    return [leaf for leaf in changed if isinstance(leaf, Node)]


def written_values(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    return tree_leaves(list(map(named_arguments(op, args, kwargs).get, _written_names(op))))


@cache
def _written_names(op: Any) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


@cache
def returns_alias(op: Any) -> bool:
    results = op._schema.returns
    return bool(results) and all(result.alias_info for result in results)


def is_erased(node: Node) -> bool:
    return bool(node._erased)


def binds_symbols(node: Node) -> bool:
    """True if the node's result has a data-dependent size or value: an unbacked symbol."""
    return bool(node.meta.get("unbacked_bindings"))


def traced_side(node: Node) -> Literal["forward", "backward"] | None:
    if (tag := node.meta.get("partitioner_tag")) is None:
        return None
    return "backward" if tag.endswith("backward") else "forward"


def checkpoint_tag(node: Node) -> str:
    """Returns the name of the node's `CheckpointPolicy`, or an empty string."""
    return getattr(node.meta.get("recompute"), "name", "")


def checkpoint_region(node: Node) -> int | None:
    region: int | None = node.meta.get("ac_graph_id")
    return region


def put_in_checkpoint(nodes: Iterable[Node], region: int) -> None:
    """Tags the nodes as tracing `torch.utils.checkpoint` would have."""
    for node in nodes:
        node.meta |= {"recompute": CheckpointPolicy.PREFER_RECOMPUTE, "ac_graph_id": region}


def input_position(placeholder: Node) -> int | None:
    """Returns the index of the function's argument that the placeholder is, or is a part of."""
    description = placeholder.meta.get("desc")
    while isinstance(description, descriptors.SubclassGetAttrAOTInput):
        description = description.base
    return description.idx if isinstance(description, descriptors.PlainAOTInput) else None


def is_plain_input(placeholder: Node) -> bool:
    """True for a plain argument or incoming gradient: no subclass's part or effect token."""
    plain = descriptors.PlainAOTInput, descriptors.TangentAOTInput
    return isinstance(placeholder.meta.get("desc"), plain)


def descriptions(graph: Graph) -> list[Any]:
    """AOTAutograd's description of each result, or nothing for a graph from elsewhere."""
    return tree_leaves(graph.output_node().meta.get("desc", []))


def _described(graph: Graph, field: str) -> dict[int, Node]:
    inputs = {node.meta.get("desc"): node for node in graph.find_nodes(op="placeholder")}
    found = {}
    for position, description in enumerate(descriptions(graph)):
        owner = getattr(description, field, None)
        if owner is not None and owner in inputs:
            found[position] = inputs[owner]
    return found


def inputs_written_after_forward(graph: Graph) -> set[Node]:
    """The inputs that AOTAutograd itself overwrites once the forward graph has returned."""
    marked = graph.find_nodes(op="placeholder")
    marked = [node for node in marked if node.meta.get("aot_runtime_epilogue_input_mutation")]
    return {*marked, *overwriting_results(graph).values()}


def overwriting_results(graph: Graph) -> dict[int, Node]:
    """For each output position that AOTAutograd copies into an input, that input."""
    return _described(graph, "mutated_input")


def gradient_owners(graph: Graph) -> dict[int, Node]:
    """For each output position that is a gradient, the input that it is the gradient of."""
    return _described(graph, "grad_of")


def subclass_results(graph: Graph) -> list[int]:
    """The positions of the results that are inner tensors of a subclass."""
    described = enumerate(descriptions(graph))
    return [i for i, each in described if isinstance(each, descriptors.SubclassGetAttrAOTOutput)]


def output_position(graph: Graph, position: int) -> int | None:
    """Returns the index of the function's output that a result is, or is a part of."""
    description = descriptions(graph)[position]
    while isinstance(description, descriptors.SubclassGetAttrAOTOutput):
        description = description.base
    return description.idx if isinstance(description, descriptors.PlainAOTOutput) else None


def describe_outputs(output: Node, kept: Sequence[Any], saved: Sequence[Node] = ()) -> None:
    unchecked = descriptors.SavedForBackwardsNoVcCheckAOTOutput
    checked = descriptors.SavedForBackwardsAOTOutput
    added = [(unchecked if n.meta.get(UNCHECKED) else checked)(i) for i, n in enumerate(saved)]
    output.meta["desc"] = [*kept, *added]
    output.meta["output_stack_traces"] = [
        result.meta.get("stack_trace") if isinstance(result, Node) else None
        for result in tree_leaves(output.args)
    ]


def module(root: GraphModule, graph: Graph) -> GraphModule:
    made: GraphModule = _make_graph_module(root, graph)
    return made


def copy_of(graph: GraphModule) -> GraphModule:
    return module(graph, copy.deepcopy(graph.graph))


def without_values(graph: GraphModule) -> GraphModule:
    """Returns a copy without metadata, so that it keeps no fake tensor or compilation alive."""
    bare = copy.deepcopy(graph.graph)
    for node in bare.nodes:
        node.meta = {}
    return GraphModule({}, bare)


def as_boxed(run: Any) -> Callable[..., Any]:
    """Tells AOTAutograd that `run` takes one list."""
    run._boxed_call = True
    boxed: Callable[..., Any] = run
    return boxed


def is_boxed(run: Any) -> bool:
    return bool(getattr(run, "_boxed_call", False))


def expression(scalar: Any) -> Any:
    """A symbolic scalar as a SymPy expression, on which arithmetic adds no guard."""
    if not isinstance(scalar, torch.SymInt | torch.SymFloat | torch.SymBool):
        return scalar
    return scalar.node.expr


@lru_cache(maxsize=4096)
def python_source(size: sympy.Expr) -> str:
    return str(PythonPrinter().doprint(size))


def symbols_in(values: Iterable[Any]) -> set[sympy.Symbol]:
    """The symbols in the values' sizes, both before and after the ShapeEnv's replacements."""
    found: set[sympy.Symbol] = set()
    for item in values:
        scalars = [*item.shape] if isinstance(item, torch.Tensor) else [item]
        if isinstance(item, torch.Tensor) and item.layout == torch.strided:
            scalars += [*item.stride(), item.storage_offset(), item.untyped_storage().nbytes()]
        for scalar in scalars:
            if isinstance(scalar, torch.SymInt | torch.SymFloat | torch.SymBool):
                node: Any = scalar.node
                if hasattr(node, "_expr"):  # A jagged side may be a bare token.
                    found |= node.expr.free_symbols | node._expr.free_symbols
    return found


def shape_env(values: Iterable[Any]) -> Any:
    for item in values:
        if isinstance(item, torch.SymInt | torch.SymFloat | torch.SymBool):
            return getattr(item.node, "shape_env", None)
        if (mode := getattr(item, "fake_mode", None)) is not None:
            return mode.shape_env
    return None


_AS_IF: ContextVar[Mapping[str, int]] = ContextVar("tightfit_sizes", default=MappingProxyType({}))


def hint(env: Any, symbol: sympy.Symbol) -> int | None:
    if symbol.name in _AS_IF.get():
        return int(_AS_IF.get()[symbol.name])
    hints = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
    known = hints.get(symbol)
    return int(known) if isinstance(known, sympy.Integer) else None


def upper_bound(env: Any, symbol: sympy.Symbol) -> int | None:
    upper = getattr(env.var_to_range.get(symbol), "upper", None)  # A jagged side has no range.
    return int(upper) if isinstance(upper, sympy.Integer) and upper < 2**62 else None


def surely(condition: Any) -> bool:
    return bool(symbolic_shapes.statically_known_true(condition))


def surely_contiguous(tensor: torch.Tensor, order: Sequence[int] | None = None) -> bool:
    """True if the tensor is provably contiguous, with its axes in `order` if that is given."""
    if tensor.layout != torch.strided:
        return False
    step: Any = 1
    for axis in reversed(order or range(tensor.dim())):
        side, stride = tensor.shape[axis], tensor.stride(axis)
        if not (surely(side == 1) or surely(stride == step)):
            return False
        step *= side
    return True


def traced_size(size: Any) -> Any:
    """Returns a size's traced value without adding a guard, or None if it is data-dependent."""
    if not isinstance(size, torch.SymInt):
        return size
    if size.node.hint is None or not _AS_IF.get():
        return size.node.hint
    expression, env = size.node.expr, size.node.shape_env
    return int(expression.subs({each: hint(env, each) for each in expression.free_symbols}))


@contextmanager
def as_if_traced_at(sizes: Mapping[str, int]) -> Iterator[None]:
    """A context in which rewrites and extraction take `sizes` as the symbols' traced values."""
    token = _AS_IF.set(sizes)
    try:
        yield
    finally:
        _AS_IF.reset(token)


@contextmanager
def faking(mode: Any) -> Iterator[None]:
    """Runs ops on fake tensors exactly as a graph has them."""
    with mode, enable_python_dispatcher(), torch._C._DisableAutocast(), torch.no_grad():
        yield


def new_symbolic_mode() -> Any:
    """Returns a fake mode with symbols of its own, on which Dynamo has no guards."""
    return FakeTensorMode(shape_env=symbolic_shapes.ShapeEnv(), allow_non_fake_inputs=True)


def new_size(mode: Any, example: int) -> Any:
    """Returns a new symbolic size, which is taken to be at least 2."""
    from torch._dynamo.source import ConstantSource

    env = mode.shape_env
    source = ConstantSource(f"tile_size_{len(env.var_to_range)}")
    symbol = env.create_symbol(example, source, symbolic_shapes.DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=example, source=source)


def guards_of(inputs: Sequence[Any]) -> Callable[..., bool] | None:
    """Returns a check of the symbolic inputs' values against what has been assumed, if anything."""
    guards = [guard.expr for guard in shape_env(inputs).guards]
    symbols = [each.node._expr for each in inputs if isinstance(each, torch.SymInt)]

    @lru_cache(maxsize=4096)
    def holds(*sizes: int) -> bool:
        values = dict(zip(symbols, sizes, strict=True))
        return all(guard.subs(values) for guard in guards)

    return holds if guards else None


@contextmanager
def tracing_with(inputs: Sequence[Any]) -> Iterator[None]:
    """A context for compiling a graph whose fake mode may not be that of the running trace."""
    mode = next(each.fake_mode for each in inputs if hasattr(each, "fake_mode"))
    current = torch._guards.TracingContext.try_get()
    if current is None or current.fake_mode is not mode:
        current = torch._guards.TracingContext(mode)
    with torch._guards.tracing(current):
        yield


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Runs ops on real tensors as plain eager code would, in the middle of a compilation."""
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


@contextmanager
def as_in_eager() -> Iterator[None]:
    """Lets autograd and autocast work inside an op's kernel, where the dispatcher has them off."""
    key: Any = torch._C.DispatchKey
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for each in key.AutogradFunctionality, key.AutogradOther, key.ADInplaceOrView:
        excluded = excluded.remove(each)
    with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded):
        yield


def is_tracing() -> bool:
    """True while Dynamo or AOTAutograd runs a function on its fake tensors."""
    return torch._guards.TracingContext.try_get() is not None


def plain_op(
    name: str,
    schema: str,
    run: Callable[..., Any] | None,
    fake: Callable[..., Any],
    exact: bool = True,
    capturable: bool = True,
) -> Any:
    """Defines the op `tightfit.name`. With `exact`, compilers keep its operands' traced strides."""
    tags = [torch.Tag.needs_exact_strides] if exact else []
    tags += [] if capturable else [torch.Tag.cudagraph_unsafe]
    torch.library.define(f"tightfit::{name}", schema, tags=tags)
    if run:
        torch.library.impl(f"tightfit::{name}", "default", run)
    torch.library.register_fake(f"tightfit::{name}", fake)
    return getattr(torch.ops.tightfit, name).default


def collective(name: str) -> Any:
    """Returns a functional collective, which only a torch with distributed support has."""
    return getattr(torch.ops._c10d_functional, name).default


def wrapping_op(name: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines the higher-order op `name`, which takes an op and arguments and calls it once."""

    class Wrapping(HigherOrderOperator):
        wraps_one_op = True  # Tells a compiler to call it as it is.

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return super().__call__(*args, **kwargs)  # type: ignore[no-untyped-call]

    def faked(mode: Any, /, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return fake(*args, **kwargs)

    op: Any = Wrapping(name, cacheable=True)  # type: ignore[no-untyped-call]
    op.py_impl(torch._C.DispatchKey.CompositeExplicitAutograd)(run)
    op.py_impl(torch._C.DispatchKey.BackendSelect)(run)
    op.py_impl(FakeTensorMode)(faked)
    for key in ("AutogradCPU", "AutogradCUDA", "AutogradOther"):
        op.fallthrough(getattr(torch._C.DispatchKey, key))
    return op


@cache
def with_generator_argument(op: Any) -> Any:
    """Returns the overload of `op` that differs at most by taking a generator, or None."""
    if not is_op(op):
        return None

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if a.name != "generator"]

    siblings = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    taking = (each for each in (op, *siblings) if "generator" in _defaults(each))
    return next((each for each in taking if signature(each) == signature(op)), None)


@contextmanager
def on_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """Activates `mode` on this thread only. `with mode` would also set process-wide flags."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def call_cpu_kernel(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls the CPU kernel directly, so the active dispatch mode sees the ops that it calls."""
    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def cuda_generator(index: int) -> torch.Generator:
    return torch.cuda.default_generators[index].clone_state()


def allocations(call: Callable[[], Any]) -> tuple[Any, list[int]]:
    """Returns `call()`, and the signed size of each allocation and free that this thread made."""
    autograd: Any = torch.autograd
    settings = (False, True, False, False, False, torch._C._profiler._ExperimentalConfig())
    autograd._enable_profiler_legacy(autograd.ProfilerConfig(autograd.ProfilerState.CPU, *settings))
    try:
        result = call()
    finally:
        threads = autograd._disable_profiler_legacy()
    events = [event for thread in threads for event in thread if event.kind() == "memory_alloc"]
    return result, [event.cpu_memory_usage() + event.cuda_memory_usage() for event in events]


def symbols_bound_by(scalar: Any) -> set[sympy.Symbol]:
    """Returns the symbols that a symbolic scalar equals, before and after replacements."""
    return {form for form in (scalar.node.expr, scalar.node._expr) if form.is_Symbol}


def defining_module(op: Any) -> str | None:
    """The module whose import registers a `torch.library.custom_op`."""
    definition = torch._library.custom_ops.OPDEFS.get(op._schema.name)
    return None if definition is None else str(definition._init_fn.__module__)


def overloads(value: Any) -> list[Any] | None:
    """Returns the overloads that calling `value` may run, or None if `value` is not an op."""
    if isinstance(value, torch._library.custom_ops.CustomOpDef):
        return [value._opoverload]
    if isinstance(value, OpOverloadPacket):
        found = [getattr(value, name) for name in value.overloads()]
        return [op for op in found if not is_mutable(op)] or found  # `out=` asks for the others.
    return [value] if is_op(value) else None


def is_mutable(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def has_declared_effect(op: Any) -> bool:
    is_torchs = op.namespace.startswith(("_c10d", "c10d", "_dtensor", "profiler"))
    return is_torchs or bool(torch._library.utils.is_impure(op, impure_random=False))


def python_kernels(op: Any) -> list[Any]:
    """Returns the functions behind a `torch.library.custom_op`, or nothing for any other op."""
    if (definition := torch._library.custom_ops.OPDEFS.get(op._schema.name)) is None:
        return []
    wrappers = map(inspect.unwrap, definition._backend_fns.values())
    return [definition._init_fn, *(inspect.getclosurevars(w).nonlocals["fn"] for w in wrappers)]


def is_tensor_function(value: Any) -> bool:
    """True if `value` is one of torch's native functions, such as `torch.mm`."""
    return getattr(torch._C._VariableFunctions, getattr(value, "__name__", ""), is_op) is value


def triton_call(launch: Node) -> tuple[Any, dict[str, Any], dict[str, Any], Any, dict[str, Any]]:
    """Returns a launch's kernel, constant and traced arguments, grids, and descriptor blocks."""
    given: Any = launch.kwargs
    table = triton_kernel_wrap.kernel_side_table
    named = {**table.get_constant_args(given["constant_args_idx"]), **given["kwargs"]}
    varying = {k: v for k, v in named.items() if any(isinstance(x, Node) for x in tree_leaves(v))}
    descriptors = given["tma_descriptor_metadata"]
    return (
        table.get_kernel(given["kernel_idx"]),
        {name: value for name, value in named.items() if name not in varying},
        varying,
        [tuple(grid) for grid in given["grid"]],
        {name: tuple(described[1][0]) for name, described in descriptors.items()},
    )


def traced_storages(launch: Node) -> dict[str, torch.UntypedStorage]:
    """Returns the storage of each tensor argument of a Triton launch, from before any pass ran."""
    _, traced = launch.meta.get("eager_input_vals", ((), {"kwargs": {}}))
    named = traced["kwargs"].items()
    return {name: x.untyped_storage() for name, x in named if isinstance(x, torch.Tensor)}


def triton_source(function: Any) -> str:
    """The definition of a kernel under `triton.jit`, and of all that it uses."""
    from torch._inductor.codegen import wrapper

    source = wrapper.user_defined_triton_kernel_transitive_closure_source_code(function)
    return f"@triton.jit\n{source.strip()}\n"


def size_node(graph: Graph, size: Any, known: Mapping[sympy.Expr, Node]) -> Node | int:
    """A size as a node of `graph`, computed from the nodes that hold its symbols."""
    wanted = expression(size)
    if isinstance(wanted, int) or wanted.is_number:
        return int(wanted)
    if wanted in known:
        return known[wanted]
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    symbols: Any = {symbol: torch.fx.Proxy(known[symbol], tracer) for symbol in wanted.free_symbols}
    node: Node = sympy_interp(PythonReferenceAnalysis, symbols, wanted).node
    _evaluated(node)
    return node


def _evaluated(node: Any) -> Any:
    """Returns the value of arithmetic on sizes, and records it for each step that has none."""
    if "val" not in node.meta:
        node.meta["val"] = node.target(*map_arg(node.args, _evaluated))
    return node.meta["val"]


def outermost_first(tensor: torch.Tensor) -> list[int]:
    """Returns the tensor's axes by falling stride, without adding a guard."""
    strides = [sympy.sympify(expression(step)) for step in tensor.stride()]
    typical = [step.subs(dict.fromkeys(step.free_symbols, 64)) for step in strides]
    return sorted(range(tensor.dim()), key=lambda axis: -typical[axis])


def is_summed_in_float32(product: torch.Tensor) -> bool:
    """True if oneDNN computes this bfloat16 matmul in a float32 copy, for lack of AVX-512 BF16."""
    is_emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return product.dtype == torch.bfloat16 and product.device.type == "cpu" and is_emulated


def is_opaque(target: object) -> bool:
    """True if a graph's function is an operator from outside ATen, or runs a graph of its own."""
    if isinstance(target, OpOverloadPacket | OpOverload):
        return not str(target).startswith("aten.")
    return isinstance(target, torch._ops.OperatorBase)


def is_pointwise_or_view(name: str) -> bool:
    """True if ATen has a pointwise or view operator of that name that draws no random number."""
    packet = getattr(torch.ops.aten, name, None)
    forms = [getattr(packet, form) for form in getattr(packet, "overloads", list)()]
    if any(torch.Tag.nondeterministic_seeded in form.tags for form in forms):
        return False
    return any(form.is_view or torch.Tag.pointwise in form.tags for form in forms)


def was_written(fake: torch.Tensor) -> bool:
    return bool(fake._version)


def storage_id(tensor: torch.Tensor) -> int:
    """Returns the address of a tensor's storage. Under `vmap` or `grad`, the inner tensor's."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return int(tensor.untyped_storage()._cdata)


def is_static(value: object) -> bool:
    """True if Dynamo takes an input for a module's parameter or buffer."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")
