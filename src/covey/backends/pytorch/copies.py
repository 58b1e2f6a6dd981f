"""Copying a module, so that none of its functions still points at the original."""

import contextlib
import copy
import inspect
from types import CellType, FunctionType
from typing import Any

import torch


def copied(module: Any, share_frozen: bool = False) -> Any:
    """`deepcopy` leaves functions alone, so a lambda that names a layer would use the old one."""
    memo: dict[int, Any] = {
        id(p): p for p in module.parameters() if share_frozen and not p.requires_grad
    }
    for layer in module.modules():
        for value in vars(layer).values():
            if isinstance(value, torch.Tensor) and not value.is_leaf:  # as weight_norm leaves
                memo[id(value)] = value.detach().clone()
    module = copy.deepcopy(module, memo)
    twins = dict(memo)

    def rebind(holder: Any) -> None:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            holder[key] = _rebound(holder[key], twins)

    for layer in module.modules():
        for holder in (vars(layer), *vars(layer).values()):  # hooks are held in dicts
            if isinstance(holder, dict | list):
                rebind(holder)
    return module


def _rebound(function: Any, twins: dict[int, Any]) -> Any:
    """`function`, with the copies of the objects that it names."""
    if not inspect.isfunction(function):
        return function
    scope, cells = function.__globals__, list(function.__closure__ or ())
    named = (name for name in function.__code__.co_names if name in scope)
    renamed = {name: twins[id(scope[name])] for name in named if id(scope[name]) in twins}
    for position, cell in enumerate(cells):
        with contextlib.suppress(ValueError, KeyError):  # not assigned yet, or not the module's
            cells[position] = CellType(twins[id(cell.cell_contents)])
    defaults = tuple(twins.get(id(value), value) for value in function.__defaults__ or ())
    scope = scope | renamed if renamed else scope
    twin = FunctionType(function.__code__, scope, function.__name__, defaults, tuple(cells))
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
