"""PyTorch's own operator samples, each inside a small module. This file needs PyTorch, and `expecttest` for `op_db`."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

THE_OP = "op"
"""The path of the submodule that calls it."""
_MOST_LOOKED_AT = 40


class _Op(torch.nn.Module):
    def __init__(self, function: Callable[..., Any], leaves: list[Any], structure: Any) -> None:
        super().__init__()
        self.function, self.structure = function, structure
        self.leaves = [... if torch.is_tensor(leaf) else [leaf] for leaf in leaves]

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given = iter(tensors)
        leaves = [next(given) if leaf is ... else leaf[0] for leaf in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return tuple(each for each in pytree.tree_leaves(self.function(*args, **kwargs)) if torch.is_tensor(each))


class _Twice(torch.nn.Module):
    """Exact in every float type, so the op gets the sample's very values."""

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(each + each if each.is_floating_point() else each for each in tensors)


class Sandwich(torch.nn.Module):
    """The op between two healthy layers, either of which a search might blame."""

    def __init__(self, op: _Op) -> None:
        super().__init__()
        self.before, self.op, self.after = _Twice(), op, _Twice()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.after(*self.op(*self.before(*tensors)))


def operators() -> dict[str, Any]:
    """Those that take f32 on the CPU. The values of an `empty` tensor mean nothing."""
    from torch.testing._internal.common_methods_invocations import op_db

    usable = [op for op in op_db if torch.float32 in op.supported_dtypes("cpu") and "empty" not in op.name]
    return {op.full_name: op for op in usable}


def samples_of(op: Any, count: int) -> list[tuple[Sandwich, tuple[torch.Tensor, ...]]]:
    """Up to `count` modules with their inputs, spread over the operator's samples. Empty tensors are left out."""
    torch.manual_seed(0)
    found = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in itertools.islice(op.sample_inputs("cpu", torch.float32), _MOST_LOOKED_AT):
            leaves, structure = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
            tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
            if tensors and all(
                each.layout == torch.strided and each.numel() and not each.is_complex() for each in tensors
            ):
                inputs = tuple((each / 2 if each.is_floating_point() else each).contiguous() for each in tensors)
                found.append((Sandwich(_Op(op.op, leaves, structure)).eval(), inputs))
    return found[:: -max(1, len(found) // count)][:count]
