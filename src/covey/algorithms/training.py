"""`Training`: the parts of a round that the training algorithms share."""

from collections.abc import Callable, Iterable
from typing import Any, Never, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey import language as cv
from covey.aggregators.chains import Steps, aggregator_of
from covey.aggregators.codecs import Codec, for_downloads
from covey.aggregators.steps import step_in_words
from covey.algorithms.algorithm import Algorithm
from covey.algorithms.local_steps import (
    Correction,
    Descent,
    weight_of_metrics,
    with_function,
    with_optimizer,
)
from covey.algorithms.optimizers import (
    KINDS,
    Optimizer,
    Scheduled,
    by_round,
    in_dtypes_of,
    optimizer_in_words,
    refuse_cut_short,
)
from covey.algorithms.private_steps import DpSgd
from covey.algorithms.torch_optimizers import at_the_server, torch_optimizer
from covey.algorithms.torch_steps import NeedsTheLoss, in_pytorch
from covey.backends.pytorch.requests import UserModule
from covey.describing.calls import changed, in_words
from covey.errors import mistake, number_in, whole_number
from covey.ir.precision import precision_of
from covey.language import Value
from covey.language.sequences import length_of_training
from covey.language.values import member_of
from covey.models import trials
from covey.models.client_state import KEPT
from covey.models.forms import by_name, matching, names_in, picked, replaced
from covey.models.model import Model, checked_model
from covey.models.trials import Dependence
from covey.types import Type

_GROUPS = ("params", "buffers")


class ClientOptions(TypedDict, total=False):
    batch_size: int | None
    epochs: int
    steps: int
    shuffle: bool
    drop_last: bool
    max_grad_norm: float | None
    accumulation_steps: int
    local: Iterable[str]
    local_buffers: bool
    aggregator: Steps | None
    download: Codec | None
    privacy: DpSgd | None


class Options(ClientOptions, total=False):
    server_optimizer: optax.GradientTransformation | None


class Training:
    """The options of the training algorithms, and the building blocks for writing your own.

    `fedavg` and its relatives pass their `**options` here. An algorithm built from these methods
    takes every kind of model and every option.

    **Schedules.** A client's optimizer starts afresh each round, with a new value for any random
    key in its state, so an Optax schedule in it counts that round's steps. For a schedule by round,
    give a function such as `lambda round: optax.sgd(schedule(round - 1))`. The number starts at 1,
    and a skipped round does not advance it. It is a traced value, so branch with `jnp.where`.

    A job is refused if a round would cut its optimizer short: if, within a typical client's round,
    a warm-up stays below 80% of its peak or a decay makes less than a quarter of its fall. To
    continue a schedule of steps across rounds, use `schedule((round - 1) * steps)`. To restart it
    each round on purpose, give `lambda round: optimizer`. With `optax.MultiSteps` or
    `optax.apply_every`, each client's steps must be a multiple of those accumulated, so set
    `steps`.

    **PyTorch's optimizers.** For a model from `from_torch`, give a `torch.optim` optimizer over
    that module's parameters. covey copies its class and each group's settings, and never steps it.
    For a schedule by round, give its scheduler, which is stepped once a round, or a function from
    the round's number, a plain `int`, to an optimizer. Only numbers may change by round. `dp_sgd`,
    `fednova` and the server's optimizer take SGD, Adam, AdamW, RAdam, Adamax, RMSprop, Adagrad and
    Adadelta. Otherwise any class works that its groups' settings can rebuild and that needs no
    closure, but a real site must install one that is not PyTorch's own.

    **Local weights.** A weight's name is its path, such as `layers.0.w`. Weights that clients keep
    stay at their initial values in `run.weights`. `run.weights_of(name)` gives a client's complete
    weights, but only on the run that `cv.simulate` returned, not on one that was opened or copied.

    **Buffers and metrics.** These bypass the aggregator's steps. Float buffers travel whole, and
    take the mean if the chain ends in a mean, or else the median. Metrics are always a weighted
    mean and counters a maximum (under `secure`, a rounded mean), so a faulty client can spoil them.

    Args:
        model: The model to train, from `cv.models`.
        optimizer: The clients' optimizer, from Optax or `torch.optim`, or a function from the
            round's number to one. If the model has its own training function, leave out this and
            the options about batches and steps.
        batch_size: The rows in a batch, or `None` for all of a client's rows. A short last batch
            runs at its true size.
        epochs: The passes over a client's rows in a round. The default is 1.
        steps: In place of `epochs`, the number of batches in a round, from as many passes as that
            takes.
        shuffle: Whether to draw a new order of rows for each client, round and pass.
        drop_last: Whether to leave out each pass's short last batch. Its rows then do not count
            towards the client's weight, and a client with no full batch does not train.
        max_grad_norm: Before each step, scales the gradient down to this L2 norm, as PyTorch's
            `clip_grad_norm_` does. An algorithm's own term, such as FedProx's, is added first.
        accumulation_steps: For a PyTorch model, how many batches make one step, whose gradient is
            their mean by rows. They run on from pass to pass, and any left at the end make a last
            step. `steps` still counts batches.
        local: The weights that each client keeps, which never travel: names of weights, names of
            layers, or patterns such as `*.bias`. `local=["head"]` gives each client its own layer
            `head`.
        local_buffers: Whether each client keeps all buffers to itself.
        server_optimizer: The server's optimizer, by default `optax.sgd(1.0)`. Its gradient is
            the mean of old weights minus new ones, and its schedules count rounds from 0. It cannot
            do a line search, since the server has no data.
        aggregator: A step or chain from `cv.aggregators` that compresses, bounds and combines the
            updates. The default is the weighted mean.
        download: A codec that compresses the parameters on their way to the clients, such as
            `quantize(8)`, `bfloat16()` or `mindspore()`. It must carry every weight. The server
            keeps exact parameters, and an update is measured from what the client received. Clients
            train on rounded weights, so fewer bits end further from the optimum.
        privacy: The result of `dp_sgd`, to train by DP-SGD in place of plain steps.

    Examples:
        An algorithm that steps by the sign of the clients' mean update:

        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients([([1.0], [2.0]), ([1.0], [4.0])])
        >>> training = cv.algorithms.Training(model, optax.sgd(0.1))
        >>> def one_round(state, own, rows):
        ...     start = training.receive(state, own)
        ...     trained = training.train(start, rows)
        ...     gradient = training.mean(start.params - trained.params, trained.rows)
        ...     return training.finish(state, own, trained, gradient / abs(gradient))
        >>> run = cv.simulate(cv.Job(training.algorithm(one_round), clients, rounds=2))
        >>> round(float(run.weights), 3)
        2.0
    """

    def __init__(
        self,
        model: Model,
        optimizer: Scheduled | None = None,
        *,
        batch_size: int | None = 32,
        epochs: int | None = None,
        steps: int | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        max_grad_norm: float | None = None,
        accumulation_steps: int = 1,
        local: Iterable[str] = (),
        local_buffers: bool = False,
        server_optimizer: optax.GradientTransformation | None = None,
        aggregator: Steps | None = None,
        download: Codec | None = None,
        privacy: DpSgd | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            raise mistake(
                f"this algorithm has no option `{min(unknown)}`",
                f"The shared ones are {', '.join(Options.__annotations__)}.",
                "A learning rate belongs to the optimizer, as in optax.sgd(0.1).",
            )
        self.model, self._download = checked_model(model), for_downloads(download)
        given, server_optimizer = server_optimizer, at_the_server(server_optimizer, model)
        self.aggregator = aggregator_of(aggregator, server_optimizer, model.params)
        whole_number("batch_size", 1 if batch_size is None else batch_size)
        length = length_of_training(epochs, steps)
        self._privacy = privacy and _checked(privacy, model, batch_size)
        self._private_steps = privacy.steps(**length) if privacy else 0
        self._accumulation = whole_number("accumulation_steps", accumulation_steps)
        self._max_grad_norm = (
            None if max_grad_norm is None else number_in("max_grad_norm", max_grad_norm, 1e-30)
        )
        looping = drop_last, max_grad_norm, accumulation_steps
        is_plain = looping == (False, None, 1)
        if model.trainer and (
            (optimizer, batch_size, epochs, steps) != (None, 32, None, None) or not is_plain
        ):
            raise mistake(
                f"`{model.trainer.name}` takes its own steps",
                "Leave out the optimizer, batch_size, epochs and steps, and set them in there.",
                "That also holds for drop_last, max_grad_norm and accumulation_steps.",
            )
        if privacy and not is_plain:
            raise mistake(
                "dp_sgd samples its own batches, and clips each row's gradient",
                "Leave out drop_last, max_grad_norm and accumulation_steps.",
            )
        if accumulation_steps > 1 and not model.pytorch:
            advice = "For a model in JAX, raise batch_size, or use optax.MultiSteps."
            raise mistake("`accumulation_steps` needs a model from from_torch", advice)
        self._torch = None if model.trainer else torch_optimizer(optimizer, model)
        self._optax = None if model.trainer or self._torch else by_round(optimizer, model.params)
        size, shuffle = (None, False) if model.trainer else (batch_size, shuffle)
        self._batching: Any = {"size": size, "epochs": epochs, "steps": steps, "shuffle": shuffle}
        self._batching["drop_last"] = drop_last
        self._server = Optimizer(server_optimizer or optax.sgd(1.0), "server_optimizer")

        self._first = {"params": model.params, "buffers": model.buffers}
        names = {group: names_in(self._first[group]) for group in _GROUPS}
        kept = matching(local, [*names["params"], *names["buffers"]], "local")
        self._kept = {"params": kept, "buffers": set(names["buffers"]) if local_buffers else kept}
        self._shared = {group: set(names[group]) - self._kept[group] for group in _GROUPS}
        self._of_trainer = model.trainer.first_state if model.trainer else {}
        self._is_by_round = not isinstance(optimizer, KINDS)

        options = dict[str, Any](shuffle=shuffle or bool(model.trainer), drop_last=drop_last)
        options |= {"max_grad_norm": max_grad_norm, "accumulation_steps": accumulation_steps}
        options |= {"local": sorted(kept) or (), "local_buffers": local_buffers, "privacy": privacy}
        self._optimizer = optimizer
        self._options = {n: in_words(x) for n, x in changed(Training, options).items()}
        if download:
            self._options["download"] = step_in_words(download)
        if given is not None:
            in_torch = torch_optimizer(given, model) if given is not server_optimizer else None
            words = in_torch.in_words(1)["optimizer"] if in_torch else in_words(given)
            self._options["server_optimizer"] = words

    def _arguments(self, rounds: int) -> dict[str, str]:
        if self._torch:
            return self._torch.in_words(rounds) | self._options
        found = {"optimizer": optimizer_in_words(self._optimizer, rounds)} if self._optax else {}
        return found | self._options

    def algorithm(
        self,
        round: Callable[..., Any],
        state: dict[str, Any] | None = None,
        client_state: dict[str, Any] | None = None,
        *,
        name: str | None = None,
    ) -> Algorithm:
        """Make a `cv.Algorithm` from a round that uses these methods.

        Args:
            round: `round(state, client_state, rows)`, which returns what `finish` does.
            state: Further fields of the server's state, with their initial values.
            client_state: Further fields of each client's state, with their initial values.
            name: What reports call the algorithm.
        """
        own = self._to_keep(self._first)
        keeps = bool(jax.tree.leaves(own))
        return Algorithm(
            round,
            self._first
            | {"optimizer": self._server.init(self.model.params), "round": np.int32(1)}
            | (state or {}),
            client_state=own | self._of_trainer | (client_state or {}),
            model=self.model,
            own_weights=self._with_kept if keeps else None,
            name=name,
            _arguments=self._arguments,
        )

    def receive(self, state: Value, own: Value) -> Value:
        """Send the shared weights to the clients, and join them with those that each keeps.

        Args:
            state: The server's state.
            own: The clients' states.

        Returns:
            At each client, the `params` and `buffers` to start from, and the number of the `round`.
        """

        def start(shared: Any, round: Any, own: Any) -> Any:
            both = {g: replaced(self._first[g], shared[g] | own["local"][g]) for g in _GROUPS}
            return both | {"round": round}

        params, buffers = (cv.map(self._sent, state[group], group) for group in _GROUPS)
        shared = {"params": self._download(params), "buffers": cv.broadcast(buffers)}
        sent = cv.map(start, shared, cv.broadcast(state["round"]), _without(own, self._of_trainer))
        return cv.zip(sent | {name: own[name] for name in self._of_trainer})

    def broadcast(self, params: Value) -> Value:
        """Send a value to the clients through the `download` codec.

        Args:
            params: A value at the server with the structure of the parameters.

        Returns:
            The value at each client, with zeros for the weights that clients keep.
        """
        return cv.map(self._filled, self._download(cv.map(self._sent, params)))

    def train(
        self, start: Any, rows: Value, correct: Correction | None = None, context: Any = ()
    ) -> Value:
        """Train the model at each client.

        Args:
            start: The `params`, `buffers` and `round` at each client, as `receive` gives them.
            rows: The clients' rows.
            correct: Local code, `correct(gradient, params, context)`, that returns the gradient to
                use in each step.
            context: Any values at the clients that `correct` needs.

        Returns:
            At each client, the new `params` and `buffers`, the `metrics`, the counts `rows` and
            `steps`, and `gradient`, the mean of the steps' gradients before their correction.
        """
        start, batches = cv.zip(start), cv.batches(rows, **self._batching)
        self._check(rows)
        if self.model.trainer:
            return with_function(self.model.trainer, start, batches, correct, context)
        start = cv.zip(start | {"round": self.schedule(start.round)})
        if privacy := self._privacy:
            descent = Descent(self.optimizer(), correct)
            return privacy.train(self.model, descent, start, rows, self._private_steps, context)
        (row,) = member_of(rows).parts
        descent = Descent(lambda round: self.optimizer()(round), correct, self._max_grad_norm)
        if module := self._native_module(row):
            try:
                return in_pytorch(
                    self.model,
                    module,
                    descent,
                    self._torch,
                    start,
                    batches,
                    row,
                    context,
                    self._accumulation,
                    has_noise=bool(self.aggregator.noise),
                )
            except NeedsTheLoss:
                if self._accumulation > 1:
                    raise mistake(
                        "a line search cannot be used with `accumulation_steps`"
                    ) from None
        return with_optimizer(self.model, descent, start, batches, context)

    def schedule(self, round: Value) -> Value:
        """What the clients' optimizer needs to know of the round."""
        return self._torch.numbers_in(round) if self._torch else round

    def optimizer(self) -> Callable[[Any], Optimizer]:
        """A function from what `schedule` gives to the clients' optimizer, in JAX."""
        return self._optax or by_round(self._torch and self._torch.in_jax())

    def _native_module(self, row: Type) -> UserModule | None:
        """The module for PyTorch's own loop, or None if JAX is to run the loop."""
        if not self.model.pytorch:
            return None
        cause = self._torch.why_not_in_jax if self._torch else ""
        cause = cause or "cannot convert gradient accumulation" * (self._accumulation > 1)
        work = trials.work(*(self._batching[name] for name in ("size", "epochs", "steps")))
        return self.model.pytorch.module_for(  # type: ignore[no-any-return]
            row, True, work, whole=False, cause=cause, skips_unused=bool(self._torch)
        )

    def shared(self, params: Value) -> Value:
        """Replace the weights that clients keep by zeros. Nothing is sent.

        Args:
            params: A value with the structure of the parameters, at the server or the clients.
        """
        return cv.map(lambda p: self._filled(self._sent(p)), params)

    def mean(self, params: Value, weight: Value | None = None) -> Value:
        """Combine the clients' values with the aggregator.

        Args:
            params: A value at the clients with the structure of the parameters.
            weight: Each client's weight. By default, clients count equally.

        Returns:
            The aggregate at the server, with zeros for the weights that clients keep.
        """
        return cv.map(self._filled, self.aggregator(cv.map(self._sent, params), weight))

    def finish(
        self, state: Value, own: Value, trained: Value, gradient: Value
    ) -> tuple[Value, Any, dict[str, Value]]:
        """End a round: step the server's optimizer, and combine the buffers and metrics.

        Float buffers are combined without the aggregator's steps. Other buffers become their
        maximum, or under `secure` their rounded mean. Under `gaussian`, no buffers or metrics are
        sent.

        Args:
            state: The server's state.
            own: The clients' states.
            trained: The result of `train`.
            gradient: The gradient for the server's optimizer, at the server.

        Returns:
            The server's next state, the clients' next states, and a dict of metrics whose names
            start with `train_`.
        """

        def apart(buffers: Any) -> Any:
            sent = self._sent(buffers, "buffers")
            floats = {n: x for n, x in sent.items() if jnp.issubdtype(x.dtype, jnp.inexact)}
            return floats, {n: x * 1 for n, x in sent.items() if n not in floats}

        def update(state: Any, gradient: Any, loss: Any, floats: Any, others: Any) -> Any:
            old, moments = state["params"], state["optimizer"]
            params, moments = self._server.step(old, moments, gradient, value=loss)
            buffers = replaced(state["buffers"], floats | others)
            return state | {
                "params": replaced(old, self._sent(params)),
                "buffers": in_dtypes_of(state["buffers"], buffers),
                "optimizer": moments,
                "round": state["round"] + 1,
            }

        def combined() -> tuple[Any, Any, dict[str, Value]]:
            aggregator, (floats, others) = self.aggregator, cv.map(apart, trained.buffers)
            if aggregator.noise:
                return {}, {}, {}
            if aggregator.secure:
                wide = cv.map(
                    lambda tree: {n: x.astype(np.float64) for n, x in tree.items()}, others
                )
                means = aggregator.mean(wide, trained.rows)
                others = cv.map(lambda tree: jax.tree.map(jnp.rint, tree), means)
            else:
                others = cv.max(others)
            floats = aggregator.beside(floats, trained.rows)
            return floats, others, {**aggregator.mean(trained.metrics, weight_of_metrics(trained))}

        floats, others, metrics = combined()
        return (
            cv.map(update, state, gradient, metrics.get("loss"), floats, others),
            {**own, **cv.map(self._to_keep, _without(trained, [KEPT]))}
            | {name: trained[name] for name in self._of_trainer.keys() & {KEPT}},
            {f"train_{name}": value for name, value in metrics.items()},
        )

    def _check(self, rows: Value) -> None:
        """Refuse settings that, on these rows, would not train as they do outside covey."""
        (row,), model, sizes = member_of(rows).parts, self.model, trials.sizes()
        size = self._batching["size"]
        if self._batching["drop_last"] and sizes is not None and sizes[-1] < size:
            what = f"with drop_last, no client has a batch of {size} rows, so none would train"
            raise mistake(what, f"The largest has {sizes[-1]}. Lower batch_size.")
        if self._optax:
            steps = [self._private_steps] if self._privacy else _steps_on(sizes, self._batching)
            steps = steps and [-(-count // self._accumulation) for count in steps]
            refuse_cut_short(self._optax, model.params, steps, self._is_by_round)
        epochs = self._batching["epochs"] or 1
        if sizes is not None and int(sizes[-1]) * epochs >= 2**31:
            what = f"a client would train on {int(sizes[-1]) * epochs:,} rows in a round"
            raise mistake(f"{what}, and the most is 2^31 - 1", "Use fewer epochs, and more rounds.")
        buffers = by_name(model.buffers)
        unsent = {
            n for n in self._shared["buffers"] if jnp.issubdtype(buffers[n].dtype, jnp.inexact)
        }
        if self.aggregator.noise and unsent:
            stale = unsent if model.trainer else unsent & Dependence(model, row).buffers
            if stale:
                raise mistake(
                    f"under gaussian no buffer is sent, so `{min(stale)}` would stay as it began",
                    "For BatchNorm, use GroupNorm in its place, or local_buffers=True.",
                )

    def _sent(self, weights: Any, group: str = "params") -> dict[str, Any]:
        return picked(weights, self._shared[group])

    def _to_keep(self, weights: Any) -> dict[str, Any]:
        return {"local": {group: picked(weights[group], self._kept[group]) for group in _GROUPS}}

    def _with_kept(self, weights: Any, own: Any) -> Any:
        return {group: replaced(weights[group], own["local"][group]) for group in _GROUPS}

    def _filled(self, shared: Any) -> Any:
        with precision_of(self.model.params):
            return replaced(jax.tree.map(jnp.zeros_like, self.model.params), shared)


def _without(value: Value, names: Iterable[str]) -> dict[str, Value]:
    """Leaves out fields of unknown size, for each of which code would be compiled anew."""
    return {name: value[name] for name in value.keys() if name not in names}  # noqa: SIM118


def _steps_on(sizes: Any, batching: Any) -> list[int] | None:
    """How many steps clients of these sizes take in a round, or None if that is not known."""
    size, epochs, steps = (batching[name] for name in ("size", "epochs", "steps"))
    if steps or size is None:
        return [steps or epochs or 1]
    if sizes is None:
        return None
    counts = sizes // size if batching["drop_last"] else -(-sizes // size)
    return [count * (epochs or 1) for count in counts.tolist() if count]


def _checked(privacy: Any, model: Model, batch_size: int | None) -> DpSgd:
    if not isinstance(privacy, DpSgd):
        advice = "For whole clients, put cv.aggregators.gaussian in the `aggregator` instead."
        raise mistake("`privacy` must be made by cv.algorithms.dp_sgd", advice)
    if model.trainer:
        raise mistake(f"dp_sgd must take the steps, and `{model.trainer.name}` takes its own")
    if batch_size != 32:
        advice = "Leave out batch_size, and set its `sample_rate`."
        raise mistake("dp_sgd samples its own batches", advice)
    return privacy
