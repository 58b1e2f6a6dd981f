"""A `torch.optim` optimizer as plain data: its class, and the settings of each parameter group."""

import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from covey.backends.pytorch.aten import Plain
from covey.backends.pytorch.tensors import is_instance, is_tensor
from covey.errors import CoveyError, mistake

# The classes that a site builds by name. Any other is Python that its owner must install.
STANDARD = frozenset(
    {"ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam"}
    | {"RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"}
)
# These choose an implementation or only record something, so they are not part of the recipe.
_INCIDENTAL = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
_OF_SCHEDULERS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
_Setting = bool | int | float | str | None


class Group(Plain, frozen=True):
    """`params` are positions among the model's parameters."""

    params: list[int]
    settings: dict[str, _Setting | list[_Setting]]


class Recipe(Plain, frozen=True):
    """`scheduled` lists the (group, name) of each setting whose numbers come anew in each round."""

    kind: str
    groups: list[Group]
    scheduled: list[tuple[int, str]] = msgspec.field(default_factory=list)

    def numbers_of(self, other: "Recipe") -> list[float]:
        """The values in `other` of the settings that are scheduled here."""
        values = (other.groups[group].settings[name] for group, name in self.scheduled)
        return [float(x) for value in values for x in np.ravel(np.asarray(value))]

    def settings(self, numbers: Any) -> list[dict[str, Any]]:
        """Each group's settings, with a round's `numbers` in place of the scheduled ones."""
        found, rest = [dict[str, Any](group.settings) for group in self.groups], iter(numbers)
        for group, name in self.scheduled:
            old = found[group][name]
            found[group][name] = [next(rest) for _ in old] if isinstance(old, list) else next(rest)
        return found


def is_optimizer(value: Any) -> bool:
    return is_instance(value, "torch.optim", "Optimizer")


def is_scheduler(value: Any) -> bool:
    return is_instance(value, "torch.optim.lr_scheduler", "LRScheduler")


def class_named(kind: str) -> Any:
    if kind not in STANDARD:
        raise CoveyError(f"The optimizer {kind!r:.60} is not one of torch.optim.")
    return getattr(sys.modules["torch"].optim, kind)


def recipe_of(optimizer: Any, positions: Mapping[int, int | None]) -> Recipe:
    """`positions` has each of the module's parameters by its id, with None for a frozen one."""
    from covey.backends.pytorch.compat import has_step_hooks

    kind = type(optimizer)
    closure = inspect.signature(kind.step).parameters.get("closure")
    if has_step_hooks(optimizer) or (closure and closure.default is closure.empty):
        raise mistake(
            f"this {kind.__name__} has a hook on its step, or needs a closure",
            "covey makes the optimizer anew for each client, and steps it with gradients alone.",
            "Use another, or keep your own loop with cv.models.from_python.",
        )
    groups = []
    for group in optimizer.param_groups:
        if not all(id(parameter) in positions for parameter in group["params"]):
            raise mistake(
                "the optimizer has a parameter that is not in this model's module",
                "Make it from module.parameters(), of the module that from_torch was given.",
            )
        params = [at for p in group["params"] if (at := positions[id(p)]) is not None]
        names = sorted(group.keys() - _INCIDENTAL - _OF_SCHEDULERS)
        groups.append(Group(params, {name: _plain(group[name], name) for name in names}))
    if not any(group.params for group in groups):
        raise mistake("the optimizer has no parameter to train", "Is every one frozen?")
    is_standard = kind.__name__ in STANDARD and kind is class_named(kind.__name__)
    recipe = Recipe(kind.__name__ if is_standard else f"{kind.__module__}.{kind.__name__}", groups)
    if not is_standard:
        _require_rebuilt(optimizer, recipe, positions)
    return recipe


def _require_rebuilt(optimizer: Any, recipe: Recipe, positions: Mapping[int, int | None]) -> None:
    """Refuses an optimizer that has a setting outside its groups, which a client's would lack."""
    params = {positions[id(p)]: p for group in optimizer.param_groups for p in group["params"]}
    try:
        rebuilt = vars(built(type(optimizer), recipe, (), params))
        plain = ((n, x) for n, x in vars(optimizer).items() if isinstance(x, _Setting | tuple))
        lost = [name for name, x in plain if name[0] != "_" and rebuilt.get(name) != x]
        cause = lost and f"Its `{lost[0]}` would be lost."
    except TypeError as error:
        cause = f"That raised TypeError: {error}"
    if cause:
        raise mistake(
            f"each client makes a new {type(optimizer).__name__} from its groups' settings alone",
            cause,
            "Keep every setting in its `defaults`, or your own loop with cv.models.from_python.",
        )


def _plain(value: Any, name: str) -> Any:
    value = value.tolist() if is_tensor(value) or isinstance(value, np.generic) else value
    if isinstance(value, tuple | list):
        return [_plain(part, name) for part in value]
    if not isinstance(value, _Setting):
        what = f"the optimizer's `{name}` is a {type(value).__name__}"
        raise mistake(what, "Its settings must be Python's numbers, flags and texts.")
    return value


def scheduled(recipes: Sequence[Recipe]) -> Recipe:
    """The first round's recipe, with its rates and any other numbers that change as scheduled."""
    first, changing = recipes[0], set[tuple[int, str]]()
    for round, recipe in enumerate(recipes, 1):
        if _without_numbers(recipe) != _without_numbers(first):
            raise mistake(
                f"the optimizer of round {round} is not like that of round 1",
                "Only its numbers may change by round, and not its class, groups or flags.",
            )
        for at, (old, new) in enumerate(zip(first.groups, recipe.groups, strict=True)):
            names = (n for n, x in new.settings.items() if x != old.settings[n] or n == "lr")
            changing.update((at, name) for name in names if new.settings[name] is not None)
    return msgspec.structs.replace(first, scheduled=sorted(changing))


def _without_numbers(recipe: Recipe) -> Any:
    def form(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(form, value))
        return float if type(value) in (int, float) else value

    forms = [{n: form(x) for n, x in group.settings.items()} for group in recipe.groups]
    return recipe.kind, [group.params for group in recipe.groups], forms


def built(kind: Any, recipe: Recipe, numbers: Sequence[float], params: Any) -> Any:
    """A new optimizer of the class `kind`, over a replica's `params`."""
    groups = [
        {name: tuple(x) if isinstance(x, list) else x for name, x in settings.items()}
        | {"params": [params[at] for at in group.params]}
        for group, settings in zip(recipe.groups, recipe.settings(numbers), strict=True)
        if group.params
    ]
    takes = _arguments_of(kind)
    given = {name: x for name, x in groups[0].items() if name in takes and name != "params"}
    wants_foreach = "foreach" in takes and recipe.kind in STANDARD
    return kind(groups, **given, **{"foreach": True} if wants_foreach else {})


@functools.cache
def _arguments_of(kind: Any) -> set[str]:
    return set(inspect.signature(kind).parameters)
