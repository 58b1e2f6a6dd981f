"""A client's `torch.optim` optimizer: its settings by round, and its rule in JAX.

PyTorch's own loop runs the optimizer itself. The rules here step a converted module, and the noisy
gradients of DP-SGD.
"""

import contextlib
import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from covey.backends.jax.body import JaxBody
from covey.backends.pytorch import optimizers
from covey.backends.pytorch.optimizers import Recipe, is_optimizer, is_scheduler, recipe_of
from covey.describing import calls
from covey.errors import CoveyError, first_of, mistake, warn
from covey.ir import intrinsics as op
from covey.ir.trees import Array
from covey.language import Value
from covey.language.body_tracing import trace_body
from covey.language.operands import apply_locally
from covey.language.values import member_of, placement_of, vars_of
from covey.models import trials
from covey.models.model import Model

_LOOK_AHEAD = 1000  # rounds beyond a job's last


def torch_optimizer(optimizer: Any, model: Model) -> "TorchOptimizer | None":
    """None unless this is PyTorch's optimizer or scheduler, or a function that gives the former."""
    is_function = callable(optimizer) and not isinstance(optimizer, type)
    if (
        is_function
        and model.pytorch
        and not str(getattr(optimizer, "__module__", "")).startswith("optax")
    ):
        try:
            first = optimizer(1)
        except Exception:  # as one for Optax may on a plain number; tracing it tells any fault
            return None
        if is_scheduler(first):
            advice = (
                "Give the scheduler itself, which is stepped once a round, or return the optimizer."
            )
            raise mistake(
                "a function of the round must give an optimizer, and no scheduler", advice
            )
        return TorchOptimizer(optimizer, first, model) if is_optimizer(first) else None
    if not (is_optimizer(optimizer) or is_scheduler(optimizer)):
        return None
    if not model.pytorch:
        advice = "Use optax.sgd(0.1, momentum=0.9) or another of Optax's."
        raise mistake("an optimizer of torch.optim needs a model from from_torch", advice)
    if is_optimizer(optimizer) and "initial_lr" in optimizer.param_groups[0]:
        raise mistake(
            "this optimizer has a scheduler, which would never be stepped",
            "Give the scheduler in the optimizer's place. It is stepped once a round.",
        )
    return TorchOptimizer(optimizer, getattr(optimizer, "optimizer", optimizer), model)


def at_the_server(optimizer: Any, model: Model) -> Any:
    """An optimizer of PyTorch's as Optax's. Any other is left as it is."""
    found = torch_optimizer(optimizer, model) if is_optimizer(optimizer) else None
    return found.in_jax()(None) if found else optimizer


class TorchOptimizer:
    """`given` is an optimizer, a scheduler or a function of the round. `first` is round 1's."""

    def __init__(self, given: Any, first: Any, model: Model) -> None:
        self._positions, self._names = model.pytorch.positions, list(model.params)
        self._recipes, self.kind = [recipe_of(first, self._positions)], type(first)
        self._function = None if is_optimizer(given) else given
        if is_scheduler(given):
            self._function = _Stepping(given)
        self._scheduler = {"scheduler": calls.in_words(given)} if is_scheduler(given) else {}

    def in_words(self, rounds: int) -> dict[str, str]:
        """The optimizer and any scheduler, for a run's settings."""
        recipes = self._through(rounds)
        if not self._function:
            return {"optimizer": self._recipe_in_words(recipes[0])}
        words = calls.by_round(lambda round: self._recipe_in_words(recipes[round - 1]), rounds)
        return {"optimizer": words} | self._scheduler

    def _recipe_in_words(self, recipe: Recipe) -> str:
        groups, texts = [group for group in recipe.groups if group.params], []
        takes = inspect.signature(self.kind).parameters
        for group in groups:
            given: Any = {n: tuple(x) if type(x) is list else x for n, x in group.settings.items()}
            given = {name: given[name] for name in takes if name in given}
            named = {n: x for n, x in given.items() if n == "lr"} | calls.changed(self.kind, given)
            names = [self._names[at] for at in group.params]
            whose = f" for {first_of(names, 3)}" * (len(names) < len(self._names))
            texts.append(calls.called(self.kind.__name__, named) + whose)
        return "; ".join(texts)

    def _through(self, rounds: int) -> list[Recipe]:
        while self._function and len(self._recipes) < rounds:
            if not is_optimizer(made := self._function(round := len(self._recipes) + 1)):
                raise mistake(f"optimizer({round}) gave a {type(made).__name__}, and no optimizer")
            self._recipes.append(recipe_of(made, self._positions))
        return self._recipes[:rounds]

    @property
    def recipe(self) -> Recipe:
        if not self._function:
            return self._recipes[0]
        return optimizers.scheduled(self._through(trials.rounds()))

    def numbers_in(self, round: Value) -> Value:
        """The scheduled numbers of a round, from a table of all the job's rounds."""
        if not self._function:
            return round
        if not trials.has_job():
            raise mistake("a torch.optim optimizer by round needs a cv.Job, to know the rounds")
        recipe = self.recipe
        if isinstance(self._function, _Stepping):
            self._warn_of_long_warm_up(trials.rounds())
        table = np.array(list(map(recipe.numbers_of, self._through(trials.rounds()))))

        def schedule(round: Array) -> Array:
            return jnp.asarray(table)[round - 1]

        traced, type = trace_body(schedule, [member_of(round)], "schedule", wide=True)
        body = _Table(traced.name, traced.jaxpr, True, traced.function, None, table)
        return apply_locally(op.MAP, [vars_of(round)], type, placement_of(round), [body])

    def _warn_of_long_warm_up(self, rounds: int) -> None:
        with contextlib.suppress(CoveyError):  # as when the scheduler has no more steps
            self._through(min(10 * rounds, rounds + _LOOK_AHEAD))
        groups: list[Any] = [recipe.groups for recipe in self._recipes]
        rates = [max(group.settings["lr"] for group in each) for each in groups]
        if rounds > 1 and max(rates) > 1.25 * max(rates[:rounds]):
            warn(
                f"the scheduler is still warming up after all {rounds} rounds. It is stepped "
                "once a round, so give its lengths in rounds, and not in batches."
            )

    @property
    def why_not_in_jax(self) -> str:
        kind = self._recipes[0].kind
        return "" if kind in _RULES else f"cannot convert the optimizer {kind}"

    def in_jax(self) -> Callable[[Array], optax.GradientTransformation]:
        """A function from what `numbers_in` gives to the same rule for Optax."""
        if self.why_not_in_jax:
            raise mistake(
                f"this algorithm steps in JAX, and covey {self.why_not_in_jax}",
                f"Use one of Optax's, or torch.optim's {', '.join(_RULES)}.",
            )
        return functools.partial(_transformation, self.recipe, self._names)


@dataclass(frozen=True, eq=False)
class _Table(JaxBody):
    """A schedule's table. That is not part of its identity, so a run can go on for longer."""

    table: Array = None

    def identity(self) -> Any:
        return self.name

    @property
    def schedule(self) -> Sequence[Array]:
        return list(self.table)


class _Stepping:
    """Steps a copy of a scheduler at each call, and gives its optimizer."""

    def __init__(self, scheduler: Any) -> None:
        if type(scheduler).__name__ == "ReduceLROnPlateau":
            advice = "Use a schedule that depends only on the round."
            raise mistake(
                "ReduceLROnPlateau needs scores, which no client's optimizer sees", advice
            )
        groups = scheduler.optimizer.param_groups
        self._scheduler = copy.deepcopy(scheduler, {id(p): p for g in groups for p in g["params"]})

    def __call__(self, round: int) -> Any:
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
            try:
                self._scheduler.step()
            except ValueError as error:
                advice = (
                    "It is stepped once a round, so give it as many steps as the job has rounds."
                )
                raise mistake(f"the scheduler fails in round {round}: {error}", advice) from None
        return self._scheduler.optimizer


def _transformation(
    recipe: Recipe, names: list[str], numbers: Array
) -> optax.GradientTransformation:
    rule, slots = _RULES[recipe.kind]
    numbers = [(x, x.astype(np.float32)) for x in numbers] if recipe.scheduled else []
    settings = [recipe.settings(pair[is_narrow] for pair in numbers) for is_narrow in (0, 1)]
    group_of = {names[at]: i for i, group in enumerate(recipe.groups) for at in group.params}

    def options_of(name: str, weight: Array) -> Any:
        return settings[weight.dtype != np.float64][group_of[name]]

    def init(params: Any) -> Any:
        kept = {n: dict.fromkeys(slots(options_of(n, params[n])), 0 * params[n]) for n in group_of}
        return {"step": jnp.zeros((), np.int32), "kept": kept}

    def update(gradient: Any, state: Any, params: Any) -> tuple[Any, Any]:
        changes, kept = {name: jnp.zeros_like(x) for name, x in params.items()}, dict[str, Any]()
        for name in group_of:
            p, options, kept[name] = params[name], options_of(name, params[name]), {}
            kept[name] |= state["kept"][name]
            t = (state["step"] + 1).astype(jnp.promote_types(p.dtype, np.float32))
            g, decay = gradient[name] * (-1 if options["maximize"] else 1), options["weight_decay"]
            is_decoupled = options.get("decoupled_weight_decay") and _is_on(decay)
            g = g + decay * p if _is_on(decay) and not is_decoupled else g
            step = rule(g, kept[name], t, **options)
            changes[name] = -options["lr"] * (step + decay * p if is_decoupled else step)
        return changes, {"step": state["step"] + 1, "kept": kept}

    return optax.GradientTransformation(init, update)


def _is_on(setting: Any) -> bool:
    return not isinstance(setting, int | float) or setting != 0


def _unbiased(beta: Any, t: Array) -> Array:
    """1 - beta^t, to full precision."""
    return -jnp.expm1(t * jnp.log1p(jnp.asarray(beta - 1, t.dtype)))


# Each rule gives the step that the rate multiplies, and updates the dict `kept`.


def _sgd(g: Array, kept: Any, t: Array, momentum: Any, dampening: Any, **rest: Any) -> Array:
    if not _is_on(momentum):
        return g
    v = kept["v"] = jnp.where(t == 1, g, momentum * kept["v"] + (1 - dampening) * g)
    return jnp.where(momentum == 0, g, g + momentum * v if rest["nesterov"] else v)


def _moments(g: Array, kept: Any, betas: Any) -> tuple[Array, Array]:
    kept["m"] += (1 - betas[0]) * (g - kept["m"])
    kept["v"] = betas[1] * kept["v"] + (1 - betas[1]) * g * g
    return kept["m"], kept["v"]


def _adam(g: Array, kept: Any, t: Array, betas: Any, eps: Any, amsgrad: bool, **_: Any) -> Array:
    m, v = _moments(g, kept, betas)
    if amsgrad:
        v = kept["most"] = jnp.maximum(kept["most"], v)
    return m / _unbiased(betas[0], t) / (jnp.sqrt(v / _unbiased(betas[1], t)) + eps)


def _radam(g: Array, kept: Any, t: Array, betas: Any, eps: Any, **_: Any) -> Array:
    (m, v), share = _moments(g, kept, betas), _unbiased(betas[1], t)
    most = 2 / (1 - betas[1]) - 1
    length = most - 2 * t * (1 - share) / share
    ratio = (length - 4) * (length - 2) * most / ((most - 4) * (most - 2) * length)
    adapted = jnp.sqrt(ratio * share) / (jnp.sqrt(v) + eps)
    return m / _unbiased(betas[0], t) * jnp.where(length > 5, adapted, 1)


def _adamax(g: Array, kept: Any, t: Array, betas: Any, eps: Any, **_: Any) -> Array:
    kept["m"] += (1 - betas[0]) * (g - kept["m"])
    kept["v"] = jnp.maximum(betas[1] * kept["v"], abs(g) + eps)
    return kept["m"] / _unbiased(betas[0], t) / kept["v"]


def _rmsprop(g: Array, kept: Any, t: Array, alpha: Any, eps: Any, **rest: Any) -> Array:
    v = kept["v"] = alpha * kept["v"] + (1 - alpha) * g * g
    if rest["centered"]:
        kept["mean"] += (1 - alpha) * (g - kept["mean"])
        v -= kept["mean"] ** 2
    kept["m"] = rest["momentum"] * kept["m"] + g / (jnp.sqrt(v) + eps)
    return kept["m"]


def _adagrad(g: Array, kept: Any, t: Array, lr_decay: Any, eps: Any, **rest: Any) -> Array:
    kept["v"] += g * g
    root = jnp.sqrt(kept["v"] + rest["initial_accumulator_value"])
    return g / (root + eps) / (1 + (t - 1) * lr_decay)


def _adadelta(g: Array, kept: Any, t: Array, rho: Any, eps: Any, **_: Any) -> Array:
    kept["v"] = rho * kept["v"] + (1 - rho) * g * g
    step = jnp.sqrt(kept["m"] + eps) / jnp.sqrt(kept["v"] + eps) * g
    kept["m"] = rho * kept["m"] + (1 - rho) * step * step
    return step


_ADAM = _adam, lambda options: ["m", "v", *["most"] * options["amsgrad"]]
_RULES: dict[str, tuple[Callable[..., Array], Callable[[Any], list[str]]]] = {
    "SGD": (_sgd, lambda options: ["v"] * _is_on(options["momentum"])),
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "RAdam": (_radam, lambda options: ["m", "v"]),
    "Adamax": (_adamax, lambda options: ["m", "v"]),
    "RMSprop": (_rmsprop, lambda options: ["m", "v", *["mean"] * options["centered"]]),
    "Adagrad": (_adagrad, lambda options: ["v"]),
    "Adadelta": (_adadelta, lambda options: ["m", "v"]),
}
