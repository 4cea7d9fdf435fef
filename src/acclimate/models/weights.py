"""Private copies of a network that share one read-only set of weights."""

import copy
import hashlib
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn


def fingerprint(module: nn.Module) -> str:
    """SHA-256 of the names, shapes and values of a module's parameters and buffers."""
    digest = hashlib.sha256()
    for name, value in sorted(module.state_dict().items()):
        if isinstance(value, Tensor):
            digest.update(f"{name}{tuple(value.shape)}{value.dtype}".encode())
            digest.update(value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


# Keyed on content, so a model that its owner trains further never meets its old weights here.
_snapshots: WeakValueDictionary[tuple[str, str, torch.device, bool], nn.Parameter] = WeakValueDictionary()


def snapshot(module: nn.Module, key: str, device: torch.device, *, channels_last: bool) -> nn.Module:
    """Copy `module`, whose fingerprint is `key`, to `device`. Equal models get the same parameters."""
    shared: dict[int, object] = {}
    for name, parameter in module.named_parameters():
        reorder = channels_last and parameter.ndim == 4
        held = _snapshots.get((key, name, device, reorder))
        if held is None:
            layout = torch.channels_last if reorder else torch.contiguous_format
            value = parameter.detach().to(device, memory_format=layout, copy=True)
            held = _snapshots[key, name, device, reorder] = nn.Parameter(value, requires_grad=False)
        shared[id(parameter)] = held
    return _copy(module, shared).to(device).eval()


def share(module: nn.Module) -> nn.Module:
    """Copy the structure and buffers of `module`, and share its parameters."""
    return _copy(module, {id(parameter): parameter for parameter in module.parameters()})


def _copy(module: nn.Module, shared: dict[int, object]) -> nn.Module:
    # deepcopy refuses a tensor with a history, such as the product that weight_norm caches.
    for layer in module.modules():
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                shared[id(value)] = value.detach()
    return copy.deepcopy(module, shared)
