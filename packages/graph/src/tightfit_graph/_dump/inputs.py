"""Writes a graph's inputs: their shapes and types as JSON, and their values as raw bytes."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tightfit_graph import _torch
from tightfit_graph._dump.loader import FORMAT, extent, read_metadata
from tightfit_graph._fx import draws as _draws
from tightfit_graph._fx import nodes as _nodes

_UNKNOWN_SIZE = 8
"""The example for a data-dependent size: small, but not 0 or 1, which torch specializes."""


def write_metadata(graph: GraphModule, constants: Mapping[str, Any], folder: Path) -> None:
    placeholders = graph.graph.find_nodes(op="placeholder")
    with _torch.real_tensors():
        held = [_real_entry(name, value, folder) for name, value in constants.items()]
    metadata = {
        "version": FORMAT,
        "torch": str(torch.__version__),
        "symbolic": bool(_torch.symbols_in(map(_strided, map(_nodes.value, placeholders)))),
        "inputs": [_traced_entry(node) for node in placeholders],
        "constants": held,
    }
    _write(metadata, folder)


def write_values(values: Mapping[str, Any], folder: Path) -> None:
    """Adds the real values of the inputs named in `values` to the dump in `folder`."""
    metadata = read_metadata(folder)
    for position, entry in enumerate(metadata["inputs"]):
        if (name := entry["name"]) in values:
            value = values[name]
            if entry["kind"] == "rng_state":
                value = _draws.as_torch_keeps_it(value, torch.device(entry["device"]))
            metadata["inputs"][position] = _real_entry(name, value, folder)
    _write(metadata, folder)


def _write(metadata: Mapping[str, Any], folder: Path) -> None:
    (folder / "inputs.json").write_text(json.dumps(metadata, indent=1, allow_nan=False) + "\n")


def _traced_entry(node: Node) -> dict[str, Any]:
    for user in node.users:
        is_redraw = user.target in (_draws.redraw, _torch.run_with_rng_state)
        if is_redraw and user.args[0] is node:  # A state of zeros would be invalid.
            device = _torch.tree_leaves(_nodes.value(user))[0].device
            return {"name": node.name, "kind": "rng_state", "device": str(device)}
    if "val" not in node.meta:
        return {"name": node.name, "kind": "other", "type": "value that tracing did not record"}
    return _entry(node.name, _nodes.value(node))


def _real_entry(name: str, value: Any, folder: Path) -> dict[str, Any]:
    if isinstance(value, torch.Tensor) and not hasattr(value, "fake_mode"):
        value = value.detach().resolve_conj().resolve_neg()
    entry = _entry(name, value)
    if entry["kind"] == "tensor" and not hasattr(value, "fake_mode") and not value.is_meta:
        entry["data"] = f"{name}.bin"
        span = value.as_strided((extent(value.shape, value.stride()),), (1,))
        span.cpu().view(torch.uint8).numpy().tofile(folder / entry["data"])
    return entry


def _entry(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return {
            "name": name,
            "kind": "tensor",
            "dtype": str(value.dtype).removeprefix("torch."),
            "device": str(value.device),
            "shape": [_number(size) for size in value.shape],
            "stride": [_number(stride) for stride in value.stride()],
            "offset": _number(value.storage_offset()),
        }
    if value is None or isinstance(value, (int, float, *_nodes.SCALARS)):
        number = _number(value)
        is_finite = not isinstance(number, float) or math.isfinite(number)
        return {"name": name, "kind": "scalar", "value": number if is_finite else str(number)}
    if isinstance(value, torch.Generator):
        return {"name": name, "kind": "generator", "device": str(value.device)}
    return {"name": name, "kind": "other", "type": type(value).__name__}


def _strided(value: Any) -> Any:
    return value if getattr(value, "layout", torch.strided) == torch.strided else None


def _number(scalar: Any) -> Any:
    """Returns the value that `scalar` was traced at, or a small one if it is data-dependent."""
    if not isinstance(scalar, _nodes.SCALARS):
        return scalar
    if scalar.node.hint is not None:
        return scalar.node.hint
    env, expression = scalar.node.shape_env, _torch.expression(scalar)
    values = {symbol: _example(env, symbol) for symbol in expression.free_symbols}
    return scalar.node.pytype(expression.xreplace(values))


def _example(env: Any, symbol: Any) -> int:
    if (hint := _torch.hint(env, symbol)) is not None:
        return hint
    allowed = env.var_to_range[symbol]
    return int(max(allowed.lower, min(allowed.upper, _UNKNOWN_SIZE)))
