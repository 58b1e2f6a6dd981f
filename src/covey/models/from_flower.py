"""Running a Flower `NumPyClient` as it is."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covey.data import Clients, from_clients
from covey.errors import CoveyError, mistake, require_extra, whole_number
from covey.models.from_python import from_python
from covey.models.model import Model, OwnScoring

Config = Mapping[str, Any]


def from_flower(
    client_fn: Callable[[Any], Any],
    clients: int,
    *,
    weights: list[Any] | None = None,
    config: Config | Callable[[int], Config] | None = None,
    evaluate_config: Config | None = None,
    run_config: Config | None = None,
    buffers: Iterable[int] = (),
    metrics: Iterable[str] = (),
    evaluate_metrics: Iterable[str] = (),
) -> tuple[Model, Clients]:
    """Makes a model and its clients from the `client_fn` of a Flower app.

    This needs `pip install flwr`. Give the algorithm no optimizer. `fedavg` and its variants with a
    server optimizer work, and so does any aggregator. To have each client `evaluate` the weights,
    also give the job these clients as `validation` or `test`.

    As in Flower, `client_fn` is called anew for each `fit` and `evaluate`, and the client loads its
    own data. So covey's clients have one row each, which is their `partition-id`. They are weighted
    by the `num_examples` that they report. What `fit` leaves in `context.state` is kept if its
    update counted, and what `evaluate` leaves there is not. Clients run one at a time, unless the
    simulation runs on Ray, and covey seeds no generator for them.

    Args:
        client_fn: A function from Flower's `Context` to a `NumPyClient`, or to its `to_client()`. A
            function whose argument is named `cid` gets the client's number as text.
        clients: The number of clients, which is the context's `num-partitions`.
        weights: The initial list of arrays. By default, the first client's `get_parameters`.
        config: What `fit` gets as its config, or a function from the round's number to that.
        evaluate_config: What `evaluate` gets as its config.
        run_config: The context's `run_config`.
        buffers: The positions of any weights that a server optimizer must not step, such as
            BatchNorm's running statistics. Integers are buffers already, and take the maximum.
        metrics: The names of the metrics of `fit` to record. The history has the weighted mean of
            each, as `train_<name>`.
        evaluate_metrics: The names of the metrics of `evaluate` to record, beside its loss.

    Returns:
        The model, and the clients for the job.

    Examples:
        >>> from flwr.client import NumPyClient
        >>> class Client(NumPyClient):
        ...     def fit(self, parameters, config):
        ...         return [parameters[0] + config["step"]], 10, {}
        >>> model, clients = cv.models.from_flower(
        ...     lambda context: Client().to_client(), 3, weights=[np.zeros(2)], config={"step": 1}
        ... )
        >>> cv.simulate(cv.Job(cv.algorithms.fedavg(model), clients, rounds=2)).weights
        [array([2., 2.])]
    """
    require_extra("flwr", "from_flower")
    if not callable(client_fn) or isinstance(client_fn, type):
        raise mistake("from_flower takes the app's client_fn, and then the number of clients")
    app = _App(client_fn, whole_number("clients", clients), dict(run_config or {}))
    of_fit, of_evaluate = (
        [x] if isinstance(x, str) else list(x) for x in (metrics, evaluate_metrics)
    )
    if weights is None and not len(weights := app.client(0, {})[0].get_parameters({})):
        advice = "Give them as weights=[...], as your server gives initial_parameters."
        raise mistake("the first client has no get_parameters to give the first weights", advice)

    def fit(weights: Any, data: Any, round: int, state: dict[str, Any]) -> Any:
        from flwr.common.serde import recorddict_to_proto

        client, context = app.client(int(data[0]), state)
        new, count, found = client.fit(
            weights, dict(config(round) if callable(config) else config or {})
        )
        state["records"] = recorddict_to_proto(context.state).SerializeToString()
        chosen = _chosen(found, of_fit, "fit").items()
        return list(new), {n.removeprefix("train_"): x for n, x in chosen} | {"num_examples": count}

    def evaluate(weights: Any, data: Any, state: dict[str, Any]) -> Any:
        client, _ = app.client(int(data[0]), state)
        loss, count, found = client.evaluate(weights, dict(evaluate_config or {}))
        return loss, count, _chosen(found, of_evaluate, "evaluate")

    names = [name.removeprefix("train_") for name in of_fit]
    model = from_python(
        list(weights or ()), fit, metrics=names, buffers=map(str, buffers), weight_by="num_examples"
    )
    scoring = OwnScoring(evaluate, of_evaluate)
    return replace(model, scoring=scoring), from_clients(np.arange(clients, dtype="int32")[:, None])


@dataclass(frozen=True)
class _App:
    client_fn: Callable[[Any], Any]
    partitions: int
    run_config: dict[str, Any]

    def client(self, partition: int, state: Mapping[str, Any]) -> tuple[Any, Any]:
        """A new `NumPyClient`, and its context."""
        from flwr.client import NumPyClient
        from flwr.common import Context
        from flwr.common.serde import recorddict_from_proto
        from flwr.proto.recorddict_pb2 import RecordDict

        records = recorddict_from_proto(RecordDict.FromString(state.get("records", b"")))
        node = {"partition-id": partition, "num-partitions": self.partitions}
        context = Context(0, partition, node, records, dict(self.run_config))
        takes_cid = "cid" in inspect.signature(self.client_fn).parameters
        made = self.client_fn(str(partition) if takes_cid else context)
        if not isinstance(client := getattr(made, "numpy_client", made), NumPyClient):
            raise mistake(f"client_fn gave a {type(made).__name__}, and not a NumPyClient")
        return client, context


def _chosen(found: Config, names: list[str], method: str) -> dict[str, Any]:
    if missing := [name for name in names if name not in found]:
        raise CoveyError(f"the client's `{method}` reports {list(found)}, and no `{missing[0]}`")
    return {name: found[name] for name in names}
