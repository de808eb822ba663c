"""torch's tensors and generators, as numpy arrays. Those load on any device."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from shmvec._saving import tables
from shmvec._types import Array
from shmvec.stored import stored

if TYPE_CHECKING:
    from torch import Tensor


def is_tensor(value: Any) -> bool:
    """Whether this is an ordinary tensor or parameter."""
    torch = sys.modules.get("torch")
    is_plain = torch is not None and type(value) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and value.layout == torch.strided and not value.is_quantized  # type: ignore[union-attr]


def memory_of(tensor: Tensor) -> tuple[object, ...]:
    """Two tensors with the same result are views of the same numbers."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _bytes_of(tensor: Tensor) -> Array:
    flat = tensor.detach().cpu().resolve_conj().reshape(-1).contiguous()
    return flat.view(sys.modules["torch"].uint8).numpy() if len(flat) else np.zeros(0, np.uint8)


def _tensor(data: Array | tables.Stored, shape: tuple[int, ...], dtype: str) -> Tensor:
    torch = importlib.import_module("torch")
    tensor = torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device="cpu")
    tables.fill(_bytes_of(tensor), data)
    return cast("Tensor", tensor)


def read(thing: Any) -> object:
    if not is_tensor(thing):
        return thing.get_state().numpy().copy()
    return tables.content_of(_bytes_of(thing)), tuple(thing.shape), str(thing.dtype)


def write(thing: Any, content: Any) -> None:
    if not is_tensor(thing):
        thing.set_state(sys.modules["torch"].tensor(content, device="cpu"))
        return
    saved = _tensor(*content)
    if (saved.shape, saved.dtype) == (thing.shape, thing.dtype):
        thing.data.copy_(saved)
    else:
        thing.data = saved.to(thing.device)


def reduce(tensor: Tensor) -> object:
    is_parameter = type(tensor) is sys.modules["torch"].nn.Parameter
    details = str(tensor.device), tensor.requires_grad, is_parameter
    return rebuild, (read(tensor), *details, tensor.grad if tensor.is_leaf else None)


@stored
def rebuild(
    content: Any, device: str, requires_grad: bool, is_parameter: bool, grad: Tensor | None
) -> object:
    tensor, torch = _tensor(*content), sys.modules["torch"]
    if not device.startswith("cuda") or torch.cuda.is_available():
        tensor = tensor.to(device)
    if is_parameter:
        tensor = torch.nn.Parameter(tensor, requires_grad)
    tensor.requires_grad_(requires_grad).grad = grad
    return tensor
