"""torch's private names. This imports torch for type checkers alone, as workers may lack it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, nn

GRADIENT_HOOKS = "_backward_hooks"
"""The attribute of a tensor that holds what `register_hook` was given."""


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the very dict in which the module keeps its parameters."""
    return module._parameters


def module_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the very dict in which the module keeps its children."""
    return module._modules


def may_change_buffers(thing: object) -> bool:
    """Whether this is a module that may count its inputs, as a batch norm does in training."""
    attributes = getattr(thing, "__dict__", {})
    return bool(attributes.get("_buffers") and attributes.get("training"))


def hooks_of(holder: object) -> list[dict[int, object]]:
    """Return torch's tables of hooks on a module or an optimizer, or the global ones of a file."""
    tables = ((name, x) for name, x in vars(holder).items() if isinstance(x, dict))
    return [x for name, x in tables if name.endswith("_hooks") and "state_dict" not in name]


def is_operator(name: str) -> bool:
    """Whether `torch.<name>` only computes on tensors, or names their type."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    is_type = isinstance(vars(torch).get(name), torch.dtype)
    return is_type or name == "device" or hasattr(torch._C._VariableFunctions, name)
