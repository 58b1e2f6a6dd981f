"""A client's optimizer starts afresh each round, which must not cut it short in silence."""

import numpy as np
import optax
import pytest
from helpers import assert_close

import covey as cv

WARM_UP = optax.linear_schedule(0, 0.1, 100)


def job_of(optimizer, rows=(2,), rounds=1, make=cv.algorithms.fedavg, sites=False, **options):
    """The gradient is always 1, so the weight falls by the sum of the rates."""
    model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, lambda outputs, y: outputs)
    clients = cv.data.from_clients([(np.ones(n, "float32"),) * 2 for n in rows])
    clients = cv.data.at_sites("rows", like=clients[0]) if sites else clients
    options = options if "privacy" in options else {"batch_size": 1} | options
    return cv.Job(make(model, optimizer, **options), clients, rounds, seed=0)


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (optax.MultiSteps(optax.sgd(0.1), 4), {}),
        (optax.MultiSteps(optax.adam(0.1), 4).gradient_transformation(), {"rows": (4, 6)}),
        (optax.chain(optax.sgd(0.1), optax.apply_every(4)), {"steps": 3}),
        (lambda round: optax.MultiSteps(optax.sgd(0.1 / round), 4), {}),
        (optax.MultiSteps(optax.sgd(0.1), 4), {"rows": (4,), "sites": True}),
    ],
)
def test_gradients_that_would_be_lost_are_refused(optimizer, options):
    with pytest.raises(cv.CoveyError, match=r"gradients of 4 steps(.|\n)*multiple of 4"):
        job_of(optimizer, rounds=2, **options)


@pytest.mark.parametrize(
    ("optimizer", "change"),
    [
        (optax.sgd(WARM_UP), "warms up over about 10"),
        (optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.1, 100, 1000)), "warms up"),
        (optax.inject_hyperparams(optax.sgd)(WARM_UP), "warms up"),
        (optax.MultiSteps(optax.sgd(WARM_UP), 2), "warms up"),
        (optax.sgd(optax.cosine_decay_schedule(0.1, 1000)), r"is halfway down after about 5\d\d"),
        (optax.sgd(optax.piecewise_constant_schedule(0.1, {30: 0.1})), "is halfway down"),
    ],
)
def test_a_schedule_that_would_never_get_far_is_refused(optimizer, change):
    with pytest.raises(cv.CoveyError, match=rf"{change}(.|\n)*lambda round: optax"):
        job_of(optimizer, rounds=2)


@pytest.mark.parametrize(
    ("optimizer", "options", "total"),
    [
        (optax.MultiSteps(optax.sgd(0.1), 4), {"steps": 8}, 0.2),
        (optax.MultiSteps(optax.sgd(optax.linear_schedule(0.2, 0, 2)), 2), {"rows": (4,)}, 0.3),
        (optax.sgd(optax.linear_schedule(0, 0.2, 2)), {"rows": (4,)}, 0.5),
        (optax.sgd(lambda count: 0.4 * 0.5**count), {}, 0.6),
        (optax.inject_hyperparams(optax.sgd)(0.1), {}, 0.2),
        (optax.sgd(optax.constant_schedule(0.1)), {}, 0.2),
        (lambda round: optax.sgd(WARM_UP(round - 1)), {"rounds": 3}, 0.006),
        (lambda round: optax.sgd(WARM_UP), {"rounds": 3}, 0.003),
    ],
)
def test_the_forms_that_work(optimizer, options, total):
    assert_close(cv.simulate(job_of(optimizer, **options)).weights, -total)


@pytest.mark.parametrize("private", [False, True])
def test_an_optimizers_own_noise_differs_by_round_and_client(private):
    privacy = cv.algorithms.dp_sgd(1.0, sample_rate=1, noise_multiplier=1, delta=1e-5)
    options = {"privacy": privacy} if private else {}
    noise = optax.chain(optax.set_to_zero(), optax.add_noise(1.0, 0.0, key=0))

    def weights(rounds):
        run = cv.simulate(job_of(noise, (1, 1), rounds, cv.algorithms.ditto, mu=0, **options))
        return np.array([run.weights_of(client) for client in "01"])

    first, second = weights(1), weights(2)
    assert len(set(np.round([*first, *(second - first)], 4))) == 4


@pytest.mark.parametrize("optimizer", [optax.MultiSteps(optax.sgd(0.1), 4), optax.sgd(WARM_UP)])
def test_even_one_round_must_get_under_way(optimizer):
    with pytest.raises(cv.CoveyError, match="starts afresh each round"):
        job_of(optimizer)


def test_a_schedule_of_some_parameters_is_not_hidden_by_the_others():
    params = {"body": np.float32(0), "head": np.float32(0)}
    model = cv.models.from_jax(params, lambda p, x: x * (p["body"] + p["head"]), lambda z, y: z)
    parts = {"body": optax.sgd(WARM_UP), "head": optax.sgd(10.0)}
    optimizer = optax.multi_transform(parts, {name: name for name in params})
    clients = cv.data.from_clients([(np.ones(2, "float32"),) * 2])
    with pytest.raises(cv.CoveyError, match="warms up over about 10"):
        cv.Job(cv.algorithms.fedavg(model, optimizer), clients, 2)


def test_one_large_client_does_not_excuse_a_schedule_and_the_advice_counts_steps():
    with pytest.raises(cv.CoveyError, match=r"schedule\(\(round - 1\) \* 3\)"):
        job_of(optax.sgd(WARM_UP), (2, 3, 200), rounds=2)


def test_a_rate_by_round_works_beside_64_bit_labels():
    model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, lambda out, y: (out - 2) ** 2)
    clients = cv.data.from_clients([(np.ones(1, "float32"), np.ones(1, "int64"))])
    algorithm = cv.algorithms.fedavg(model, lambda round: optax.sgd(0.5**round / 2))
    assert cv.simulate(cv.Job(algorithm, clients, 2)).weights == pytest.approx(1.25)
