import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_same_bits, classification, clients_of, linear, linear_model

import covey as cv
from covey.algorithms import fedavg


def by_hand(params, clients, rounds, batch_size, epochs, rate):
    """FedAvg on softmax regression, in NumPy alone."""
    for _ in range(rounds):
        results, losses = [], []
        for x, y in clients:
            w, b = params["w"].astype(float), params["b"].astype(float)
            for start in [*range(0, len(y), batch_size)] * epochs:
                xs, ys = x[start : start + batch_size], y[start : start + batch_size]
                p = np.exp(xs @ w + b)
                p /= p.sum(1, keepdims=True)
                losses += list(-np.log(p[np.arange(len(ys)), ys]))
                error = (p - np.eye(3)[ys]) / len(ys)
                w, b = w - rate * xs.T @ error, b - rate * error.sum(0)
            results.append({"w": w, "b": b})
        params = {k: np.average([r[k] for r in results], 0, clients.sizes) for k in params}
    return params, np.mean(losses)


@pytest.mark.parametrize(
    ("sizes", "batch_size", "epochs"),
    [
        ((0, 1, 3, 4, 8, 9, 23), 4, 1),
        ((7, 0, 12), 3, 2),
        ((2, 5), 32, 1),
        ((3, 0, 9), None, 2),
        ((37,), 5, 3),
        # Too many batch sizes for one compiled loop.
        pytest.param(tuple(range(36)), None, 1, marks=pytest.mark.slow),
    ],
)
def test_clients_of_any_size_give_what_a_plain_loop_gives(sizes, batch_size, epochs):
    model, clients = linear_model(), clients_of(*sizes)
    algorithm = fedavg(model, optax.sgd(0.3), batch_size=batch_size, epochs=epochs, shuffle=False)
    run = cv.simulate(cv.Job(algorithm, clients, rounds=3))
    params, loss = by_hand(model.params, clients, 3, batch_size or 99, epochs, 0.3)
    assert_close((run.weights, run.history[-1]["train_loss"]), (params, loss))
    assert run.history[-1]["clients"] == len(sizes)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(optax.cosine_decay_schedule(0.1, 10)),
        optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, momentum=0.9)),
        optax.inject_hyperparams(optax.rmsprop)(0.01),
        optax.MultiSteps(optax.sgd(0.1), 2),
        optax.polyak_sgd(),
        optax.lbfgs(),
    ],
)
def test_one_client_equals_central_training_with_any_optimizer(optimizer):
    model, (x, y) = linear_model(), classification(14)
    algorithm = fedavg(model, optimizer, batch_size=5, shuffle=False)
    run = cv.simulate(cv.Job(algorithm, cv.data.from_clients([(x, y)]), rounds=1))

    @jax.jit
    def step(params, state, x, y):
        def loss(params):
            return optax.softmax_cross_entropy_with_integer_labels(linear(params, x), y).mean()

        value, grad = jax.value_and_grad(loss)(params)
        update = optax.with_extra_args_support(optimizer).update
        updates, state = update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, updates), state

    params, state = model.params, optimizer.init(model.params)
    for i in range(0, 14, 5):
        params, state = step(params, state, x[i : i + 5], y[i : i + 5])
    assert_close(run.weights, params, 1e-4)


def pulled_to(*values, dtype="float32", **options):
    """One step of this model moves a client's weight from anywhere to the mean of its labels."""
    model = cv.models.from_jax(np.zeros((), dtype), lambda w, x: w + x, optax.l2_loss)
    data = [(np.zeros(len(y), dtype), np.array(y, dtype)) for y in values]
    return fedavg(model, optax.sgd(1.0), batch_size=None, **options), cv.data.from_clients(data)


def test_the_server_optimizer_keeps_its_state_between_rounds():
    job = cv.Job(*pulled_to([4], server_optimizer=optax.sgd(0.5, momentum=0.5)), rounds=2)
    assert cv.simulate(job).weights == 2 + 0.5 * (2 + 0.5 * 4)


def test_clients_are_weighted_by_their_rows_and_an_empty_one_does_no_harm():
    run = cv.simulate(cv.Job(*pulled_to([], [1], [5, 5, 5]), rounds=1))
    assert (run.weights, run.history[0]["train_loss"]) == (4, (0.5 + 3 * 12.5) / 4)


@pytest.mark.parametrize("eager", [False, True])
def test_a_round_with_no_weight_changes_nothing_and_says_so(eager):
    job = cv.Job(*pulled_to([], [], server_optimizer=optax.adam(0.1)), rounds=2)
    with pytest.warns(cv.CoveyWarning, match="round 1 changed nothing") as caught:
        run = cv.simulate(job, eager=eager)
    assert len(caught) == 1
    assert_same_bits(run.state, job.algorithm.state)
    assert "no client with a weight above zero" in run.history[1]["skipped"]
    assert run.history[1]["train_loss"] is None


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_client_with_a_non_finite_update_is_left_out_and_counted(bad):
    with pytest.warns(cv.CoveyWarning, match="round 1 left out client 1: .*not finite"):
        run = cv.simulate(cv.Job(*pulled_to([1], [bad], [3]), rounds=1))
    (record,) = run.history
    assert (run.weights, record["clients"], record["left_out"]) == (2, 2, 1)
    assert list(record["reasons"].values()) == [["1"]]


def test_a_step_of_the_server_that_is_not_finite_is_skipped_and_blamed_on_it():
    job = cv.Job(*pulled_to([0], server_optimizer=optax.adam(0.1, eps=0)), rounds=2)
    with pytest.warns(cv.CoveyWarning, match="the server's own step"):
        assert cv.simulate(job).weights == 0


def test_labels_of_minus_one_are_not_taken_for_a_class_in_silence():
    x, y = classification(9)
    first = linear_model()
    with pytest.raises(cv.CoveyError, match="labels are -1, which this loss takes for the class 2"):
        job_of(first, (x, y - 1))
    ignoring = cv.models.from_jax(first.params, linear, lambda z, y: first.losses(z, y) * (y >= 0))
    job_of(ignoring, (x, y - 1))


@pytest.mark.parametrize("kind", ["jax", "python"])
def test_a_loss_that_is_a_sum_is_reported_for_a_row(kind):
    x = np.random.default_rng(0).normal(size=700).astype("float32")
    weight, apply, loss = np.float32(1), lambda w, x: w * x, lambda z, y: ((z - y) ** 2).sum()
    if kind == "jax":
        algorithm = fedavg(cv.models.from_jax(weight, apply, loss), optax.sgd(0))
    else:
        same = lambda w, data: (w, {"loss": (x**2).mean()})  # noqa: E731
        algorithm = fedavg(cv.models.from_python(weight, same, predict=apply, loss=loss))
    (line,) = cv.simulate(cv.Job(algorithm, cv.data.iid((x, 0 * x), 2), 1, test=(x, 0 * x))).history
    assert_close([line["train_loss"], line["test_loss"]], [(x**2).mean()] * 2)


def test_float64_weights_keep_their_precision():
    weights = cv.simulate(cv.Job(*pulled_to([1 + 2e-12], [1], dtype="float64"), rounds=1)).weights
    assert (weights.dtype, weights) == ("float64", pytest.approx(1 + 1e-12, abs=1e-15))


def test_bfloat16_weights_are_averaged_in_float32():
    run = cv.simulate(cv.Job(*pulled_to(*[[1]] * 600, dtype=jnp.bfloat16), rounds=1))
    assert (run.weights.dtype, run.weights) == (jnp.bfloat16, 1)


def test_buffers_are_averaged_or_counted_and_never_stepped():
    def apply(w, buffers, x, key, training):
        return w * x, {"mean": x.mean(), "steps": buffers["steps"] + x.shape[0], "on": training}

    buffers = {"mean": np.float32(9), "steps": np.int64(2**40), "on": False}
    model = cv.models.from_jax(1.0, apply, optax.l2_loss, buffers=buffers)
    algorithm = fedavg(model, optax.sgd(0.1), server_optimizer=optax.adam(0.1))
    clients = cv.data.from_clients([(np.float32([0]),) * 2, (np.float32([4] * 3),) * 2])
    _, buffers = cv.simulate(cv.Job(algorithm, clients, rounds=1)).weights
    expected = {"mean": np.float32(3), "steps": np.int64(2**40 + 3), "on": np.bool(True)}
    assert_same_bits(buffers, expected)


@pytest.mark.slow
def test_a_recurrent_model_with_dropout_stays_float32_beside_int64_labels():
    seen = set()

    def apply(params, buffers, x, key, training):
        def cell(h, column):
            return jnp.tanh(h @ params["u"] + column[:, None] * params["v"]), None

        h, _ = jax.lax.scan(cell, jnp.zeros((x.shape[0], 4)), x.T)
        h = h * jax.random.bernoulli(key, 0.9, h.shape) / 0.9 if training else h
        seen.add(h.dtype.name)
        return h @ params["w"], buffers

    rng = np.random.default_rng(0)
    shapes = {"u": (4, 4), "v": (4,), "w": (4, 3)}
    params = {name: rng.normal(0, 0.5, shape).astype("float32") for name, shape in shapes.items()}
    loss = optax.softmax_cross_entropy_with_integer_labels
    algorithm = fedavg(cv.models.from_jax(params, apply, loss, buffers=()), optax.sgd(0.3))
    job = cv.Job(algorithm, clients_of(70, 40), rounds=4, test=classification(50))
    run = cv.simulate(job)
    assert seen == {"float32"}
    assert run.history[-1]["train_loss"] < run.history[0]["train_loss"]
    assert_close(run.weights, cv.simulate(job, eager=True).weights)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fedavg(linear_model(), optax.sgd), "must be an Optax optimizer"),
        (lambda: fedavg(linear_model(), optax.sgd(1), batch_size=0), "`batch_size` must be"),
        (lambda: cv.models.from_jax({"n": 1}, linear, linear), "Field `n` is int32"),
        (lambda: cv.models.from_jax({"f": len}, linear, linear), "Field `f` is a builtin"),
        (lambda: cv.models.from_jax(1.0, linear, linear, buffers=()), "key, training"),
        (lambda: job_of(linear_model(features=4), classification(3)), r"helpers.py:\d+: the model"),
        (lambda: job_of(linear_model(), classification(3)[0]), r"pairs \(x, y\)"),
        (
            lambda: job_of(
                cv.models.from_jax(
                    np.ones((5, 1)), lambda w, x: x @ w, lambda o, y: jnp.mean((o - y) ** 2)
                ),
                classification(3),
            ),
            r"broadcast to \(n, n\)",
        ),
    ],
)
def test_mistakes_are_refused_before_anything_runs(build, message):
    with pytest.raises(cv.CoveyError, match=message):
        build()


def job_of(model, data):
    return cv.Job(fedavg(model, optax.sgd(0.1)), cv.data.from_clients([data]), rounds=1)
