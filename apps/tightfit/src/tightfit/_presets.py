"""Ready-made pipelines."""

from collections.abc import Mapping
from typing import Any

from tightfit._api import compile


def memory_efficient_fusion(
    model: Any,
    *,
    compiler: Any = "inductor",
    remat: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Compiles a function or module so that backward recomputes cheap ops inside its own kernels.

    It is `compile` with the `min_cut` policy and a compiler that decomposes activations, which is
    `inductor` or `torchscript`. `remat` overrides keys of the spec's section of that name, and
    `options` go to `torch.compile`.
    """
    spec = {"remat": {"policy": "min_cut", **(remat or {})}, "compile": {"compiler": compiler}}
    return compile(model, spec, **options)
