"""Reads a dump's inputs. Every dumped script holds a copy of this file, so it needs only torch."""

import json
import os
from pathlib import Path
from typing import Any

import torch

FORMAT = 1


def load_inputs(folder: str | os.PathLike[str], device: str | None = None) -> list[Any]:
    """Returns the inputs of the graph in `folder`, with the dumped sizes, strides and offsets.

    Values that were not saved are made up, the same every time: floats are uniform in [0, 1) and
    integers are zero, which is a valid index. `device` replaces the dumped devices.
    """
    return [_load(entry, Path(folder), device) for entry in read_metadata(folder)["inputs"]]


def load_constants(folder: str | os.PathLike[str]) -> dict[str, Any]:
    entries = read_metadata(folder)["constants"]
    return {entry["name"]: _load(entry, Path(folder), None) for entry in entries}


def read_metadata(folder: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(folder) / "inputs.json"
    metadata: dict[str, Any] = json.loads(path.read_text())
    if metadata.get("version") != FORMAT:
        raise ValueError(
            f"{path} has format version {metadata.get('version')!r}, but this code reads version "
            f"{FORMAT}. Use the graph.py beside it, which has its own loader."
        )
    return metadata


def extent(shape: Any, stride: Any) -> int:
    """Returns the number of storage elements that a tensor spans, gaps included."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, stride, strict=True))


def _load(entry: dict[str, Any], folder: Path, device: str | None) -> Any:
    match entry["kind"]:
        case "scalar":
            return float(entry["value"]) if isinstance(entry["value"], str) else entry["value"]
        case "tensor":
            return _tensor(entry, folder, device or entry["device"])
        case "rng_state" if entry["device"] == "cpu":
            return torch.get_rng_state()
        case "rng_state":
            return torch.get_device_module(entry["device"]).get_rng_state(entry["device"])
        case "generator":
            return torch.Generator(device or entry["device"])
    raise ValueError(
        f"The input {entry['name']} is a {entry['type']}, which a dump cannot hold. "
        "Build the inputs yourself and pass them to the script's forward()."
    )


def _tensor(entry: dict[str, Any], folder: Path, device: str) -> torch.Tensor:
    dtype, offset = getattr(torch, entry["dtype"]), entry["offset"]
    count = extent(entry["shape"], entry["stride"])
    if count and "data" in entry:
        raw = bytearray((folder / entry["data"]).read_bytes())
        if len(raw) != count * dtype.itemsize:
            raise ValueError(
                f"{folder / entry['data']} has {len(raw)} bytes, but the input {entry['name']} "
                f"needs {count * dtype.itemsize}. Dump the graph again."
            )
        values = torch.frombuffer(raw, dtype=torch.uint8).view(dtype)
    elif dtype.is_floating_point or dtype.is_complex:
        seed = sum(entry["name"].encode())
        values = torch.rand(count, generator=torch.Generator().manual_seed(seed)).to(dtype)
    else:
        values = torch.zeros(count, dtype=dtype)
    memory = torch.empty(offset + count, dtype=dtype, device=device)
    memory[offset:] = values
    return memory.as_strided(entry["shape"], entry["stride"], offset)
