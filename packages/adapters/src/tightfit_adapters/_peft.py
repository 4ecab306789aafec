"""The adapter for peft, whose wrappers call the `forward` of the model that they wrap.

That passes an applied model's compiled call by, so the wrapper must be applied too.
"""

from collections.abc import Callable

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from tightfit_adapters._library import Adapter, Library, is_from
from tightfit_step import install_patch


class Peft(Adapter):
    """It changes nothing, and only checks what `is_wrapper` relies on."""

    library = Library(
        "peft",
        "peft",
        ("0.22", "0.22"),
        ("peft.tuners.tuners_utils:BaseTunerLayer.get_base_layer",),
    )

    @staticmethod
    def matches(model: object) -> bool:
        return is_from("peft", model)


def is_wrapper(module: torch.nn.Module) -> bool:
    """True if the module is peft's wrapper of a whole model, and not of a single layer."""
    return is_from("peft", module) and not hasattr(type(module), "get_base_layer")


def follow_wrappers(
    user: object, on_wrap: Callable[[torch.nn.Module, torch.nn.Module], None]
) -> None:
    """Calls `on_wrap(wrapper, child)` when a wrapper gets a submodule, until `user` is released."""

    def on_child(parent: torch.nn.Module, _: str, child: torch.nn.Module | None) -> None:
        if child is not None and not torch.compiler.is_dynamo_compiling() and is_wrapper(parent):
            on_wrap(parent, child)

    install_patch(on_wrap, user, lambda: register_module_module_registration_hook(on_child).remove)
