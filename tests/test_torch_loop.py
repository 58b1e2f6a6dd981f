"""A recipe with torch.optim trains as a loop in plain PyTorch does, converted or not."""

import collections
import copy
import logging
import threading

import by_hand
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from by_hand import assert_same_weights
from helpers import assert_same_bits, classification, linear_model, slow_except
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import covey as cv
from covey.backends.pytorch import loop
from covey.backends.pytorch.bodies import TrainingBody

both_ways = pytest.mark.parametrize("native", [True, False])


def datasets(*sizes):
    parts = (classification(size, seed=i) for i, size in enumerate(sizes or (10, 7)))
    return [TensorDataset(*map(torch.from_numpy, part)) for part in parts]


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), *middle, nn.Linear(6, 3))


def job_of(
    module, optimizer, native=True, rounds=1, make=cv.algorithms.fedavg, data=None, **options
):
    model = cv.models.from_torch(module, options.pop("loss", F.cross_entropy), native=native)
    batching = {} if "privacy" in options else {"batch_size": 4, "shuffle": False}
    algorithm = make(model, optimizer, **batching | options)
    return cv.Job(algorithm, cv.data.from_clients(data or datasets()), rounds, seed=0)


def trained(*args, **options):
    return cv.simulate(job_of(*args, **options)).weights


def expected(module, optimizer_of, data=None, **options):
    options = {"batch_size": 4} | options
    return by_hand.fedavg(module, F.cross_entropy, data or datasets(), optimizer_of, **options)


def in_groups(module):
    first = {"params": module[0].parameters(), "lr": 0.05, "weight_decay": 0.0}
    return optim.AdamW([first, {"params": [module[2].weight]}], 0.01, weight_decay=0.3)


CONVERTED = {
    "groups": in_groups,
    "nesterov": lambda m: optim.SGD(m.parameters(), 0.1, 0.9, weight_decay=0.1, nesterov=True),
    "dampened": lambda m: optim.SGD(m.parameters(), 0.1, 0.9, dampening=0.5, maximize=True),
    "amsgrad": lambda m: optim.Adam(m.parameters(), 0.01, (0.5, 0.6), 1e-3, 0.1, amsgrad=True),
    "radam": lambda m: optim.RAdam(m.parameters(), 0.05, (0.9, 0.9), weight_decay=0.1),
    "adamax": lambda m: optim.Adamax(m.parameters(), 0.01, weight_decay=0.1),
    "rmsprop": lambda m: optim.RMSprop(m.parameters(), 1e-3, momentum=0.5, centered=True),
    "adagrad": lambda m: optim.Adagrad(m.parameters(), 0.1, 0.2, initial_accumulator_value=0.1),
    "adadelta": lambda m: optim.Adadelta(m.parameters(), weight_decay=0.1),
}


@both_ways
@pytest.mark.parametrize("name", slow_except(CONVERTED, ["groups", "nesterov", "radam"]))
def test_an_optimizer_steps_as_it_does_in_pytorch(name, native):
    module, data = network(), datasets(32, 8)
    weights = trained(module, CONVERTED[name](module), native, data=data)
    assert_same_weights(weights, expected(module, CONVERTED[name], data))


class Sign(optim.Optimizer):
    def __init__(self, params, lr, outside=1):
        super().__init__(params, {"lr": lr})
        self.outside = outside

    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data -= group["lr"] * parameter.grad.sign()


@pytest.mark.parametrize(("kind", "is_portable"), [(optim.NAdam, True), (Sign, False)])
def test_any_other_optimizer_runs_in_pytorch(kind, is_portable, converting):
    module = network()
    job = job_of(module, kind(module.parameters(), 0.01), native=None)
    assert f"cannot convert the optimizer {kind.__name__}" in cv.explain(job).replace(
        f"{__name__}.", ""
    )
    assert ("is not portable" not in cv.explain(job)) is is_portable
    assert_same_weights(
        cv.simulate(job).weights, expected(module, lambda m: kind(m.parameters(), 0.01))
    )


@pytest.mark.parametrize("make", [cv.algorithms.fedavg, cv.algorithms.fedprox])
def test_a_parameter_with_no_gradient_does_not_decay(make, converting):
    module = network()
    module.unused = nn.Parameter(torch.ones(2))
    weights = trained(
        module, optim.AdamW(module.parameters(), 0.1, weight_decay=1), None, make=make
    )
    assert weights["unused"].tolist() == [1, 1]


def by_round(module, round):
    return optim.SGD(module.parameters(), 0.2 if round < 3 else 0.02, momentum=round / 10)


@both_ways
def test_a_function_of_the_round_gets_a_plain_number_and_the_run_can_go_on(native, tmp_path):
    module = network()
    for rounds in (2, 4):
        job = job_of(module, lambda round: by_round(module, round), native, rounds)
        weights = cv.simulate(job, tmp_path).weights
    assert_same_weights(weights, expected(module, by_round, rounds=4))
    with pytest.raises(cv.CoveyError, match="a different job"):
        cv.simulate(
            job_of(module, lambda r: by_round(module, r if r < 2 else 5), native, 5), tmp_path
        )


def test_a_scheduler_is_stepped_once_a_round():
    module = network()
    scheduler = optim.lr_scheduler.StepLR(optim.SGD(module.parameters(), 0.4), 1, 0.5)
    halving = expected(module, lambda m, r: optim.SGD(m.parameters(), 0.8 / 2**r), rounds=3)
    assert_same_weights(trained(module, scheduler, rounds=3), halving)
    assert scheduler.get_last_lr() == [0.4]
    with pytest.raises(cv.CoveyError, match="would never be stepped"):
        job_of(module, scheduler.optimizer)


def warming_up(module, rate, rounds):
    return optim.lr_scheduler.LambdaLR(
        optim.SGD(module.parameters(), rate), lambda i: min(i / rounds, 1)
    )


def test_a_warm_up_from_zero_is_not_resumed_at_another_rate_and_must_end(tmp_path):
    module = network()
    cv.simulate(job_of(module, warming_up(module, 0.1, 1), rounds=2), tmp_path)
    with pytest.raises(cv.CoveyError, match="the optimizer's schedule"):
        cv.simulate(job_of(module, warming_up(module, 0.2, 1), rounds=3), tmp_path)
    with pytest.warns(cv.CoveyWarning, match="still warming up after all 5"):
        job_of(module, warming_up(module, 0.1, 500), rounds=5)


class MemoryBank(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = collections.deque(maxlen=9)

    def forward(self, x):
        self.seen.append(x.detach().mean(0))
        return x + sum(self.seen) if len(self.seen) > 4 else x


def test_a_list_that_grows_starts_anew_for_each_client(converting):
    module, data = network(MemoryBank()), datasets(24, 12, 12, 12)
    job = job_of(module, sgd(module), None, data=data)
    assert "cannot export `self.2.seen`" in cv.explain(job)
    assert_same_weights(cv.simulate(job).weights, expected(module, sgd, data))


def sgd(module):
    return optim.SGD(module.parameters(), 0.1, momentum=0.9)


@both_ways
def test_fedprox_with_clipping_and_no_short_batch(native):
    def after(local, start):
        for own, shared in zip(local.parameters(), start.parameters(), strict=True):
            own.grad += 2.0 * (own.data - shared.data)
        nn.utils.clip_grad_norm_(local.parameters(), 0.3)

    module, data = network(), datasets(14, 9, 3)
    options = {"mu": 2.0, "max_grad_norm": 0.3, "drop_last": True, "data": data}
    weights = trained(module, sgd(module), native, make=cv.algorithms.fedprox, **options)
    assert_same_weights(weights, expected(module, sgd, data, after=after, drop_last=True))


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("length", [{"epochs": 2}, {"steps": 5}])
def test_drop_last_in_the_compiled_loop_and_the_interpreter(length, eager):
    @cv.federated("{int32*}@CLIENTS")
    def totals(rows):
        return cv.reduce(lambda t, x: t + x.sum(), 0, cv.batches(rows, 4, drop_last=True, **length))

    found = totals.using(eager=eager)([list(range(n)) for n in (7, 3, 9, 0)])
    assert found == ([12, 0, 56, 0] if "epochs" in length else [30, 0, 62, 0])


@pytest.mark.parametrize("optimizer", [sgd, lambda module: optax.sgd(0.1, 0.9)])
def test_accumulated_batches_step_as_one_large_batch(optimizer):
    module, data = network(), datasets(14, 9)
    weights = trained(
        module, optimizer(module), None, data=data, batch_size=2, accumulation_steps=3
    )
    assert_same_weights(weights, expected(module, sgd, data, batch_size=6))


def test_autocast():
    def mixed(outputs, y):
        return F.cross_entropy(outputs.float(), y)

    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x)

    module, test = network(), classification(9)
    model = cv.models.from_torch(module, F.cross_entropy, autocast=torch.bfloat16)
    algorithm = cv.algorithms.fedavg(model, sgd(module), batch_size=4, shuffle=False)
    job = cv.Job(algorithm, cv.data.from_clients(datasets()), 1, test=test)
    weights = cv.simulate(job).weights
    by_its_own = by_hand.fedavg(Mixed(*module), mixed, datasets(), sgd, batch_size=4)
    assert_same_weights(weights, by_its_own)
    assert (weights["0.weight"] - expected(module, sgd)["0.weight"]).abs().max() > 2e-5
    assert "is not portable" not in cv.explain(job)


ALGORITHMS = ["scaffold", "fednova", "ditto", "fedadam"]


@pytest.mark.parametrize("name", slow_except(ALGORITHMS, ALGORITHMS[:2]))
def test_an_algorithm_gives_with_torch_optim_what_it_gives_converted_with_optax(name):
    module, make = network(), getattr(cv.algorithms, name)
    ours = cv.simulate(job_of(module, sgd(module), True, 2, make))
    theirs = cv.simulate(job_of(module, optax.sgd(0.1, 0.9), False, 2, make))
    assert_same_weights(ours.weights_of("1"), theirs.weights_of("1"))
    assert ours.history[1]["train_loss"] == pytest.approx(theirs.history[1]["train_loss"], 1e-5)


def test_fedsgd_steps_the_servers_optimizer_on_the_pooled_gradient():
    module = network()
    algorithm = cv.algorithms.fedsgd(cv.models.from_torch(module, F.cross_entropy), sgd(module))
    weights = cv.simulate(cv.Job(algorithm, cv.data.from_clients(datasets()), 3)).weights
    pooled = torch.utils.data.ConcatDataset(datasets() * 3)
    assert_same_weights(weights, expected(module, sgd, [pooled], batch_size=17))


def test_a_line_search_of_optax_still_works():
    module = network()
    assert_same_weights(
        *(trained(module, optax.lbfgs(), n, batch_size=None) for n in (True, False))
    )


def test_dp_sgd_clips_each_row_of_a_module_that_is_not_converted():
    module, (data,) = network(), datasets(6)
    privacy = cv.algorithms.dp_sgd(0.5, sample_rate=1.0, noise_multiplier=0.0, delta=1e-5)
    weights = trained(
        module, optim.Adam(module.parameters(), 0.1, eps=0.1), data=[data], privacy=privacy
    )
    local, totals = copy.deepcopy(module), [0] * 4
    for x, y in data:
        found = torch.autograd.grad(F.cross_entropy(local(x[None]), y[None]), [*local.parameters()])
        share = min(0.5 * (15 / 16) ** 0.5 / nn.utils.get_total_norm(found), 1)
        totals = [total + share * g for total, g in zip(totals, found, strict=True)]
    for parameter, total in zip(local.parameters(), totals, strict=True):
        parameter.grad = total / 6
    optim.Adam(local.parameters(), 0.1, eps=0.1).step()
    assert_same_weights(weights, local.state_dict())


class Checkpointed(nn.Dropout):
    def forward(self, x):
        return checkpoint(lambda x: F.dropout(x, 0.5).square(), x, use_reentrant=False)


@pytest.mark.parametrize("layer", [nn.Dropout, Checkpointed])
def test_draws_follow_the_seed_on_any_threads_and_the_backward_pass_sees_the_same(layer):
    module, data = network(layer()), datasets(*[8] * 12)
    runs = [cv.simulate(job_of(module, sgd(module), data=data), workers=n).state for n in (1, 4)]
    assert_same_bits(*runs)
    # A unit that is dropped has no gradient on either side, so it is the same unit on both.
    moved = trained(module, optim.SGD(module.parameters(), 1), data=datasets(1))
    before = (moved["0.bias"] != module[0].bias, (moved["3.weight"] != module[3].weight).any(0))
    assert before[0].tolist() == before[1].tolist() != [True] * 6


def test_clients_train_side_by_side_and_even_with_dropout(monkeypatch):
    module, meeting, train = (
        network(nn.Dropout(), nn.Identity()),
        threading.Barrier(2),
        loop._has_gaps,
    )
    is_training = threading.local()

    def marked(labels):
        is_training.now = True
        return train(labels)

    def meet(*_):
        if vars(is_training).pop("now", False):
            meeting.wait(timeout=30)

    monkeypatch.setattr(loop, "_has_gaps", marked)
    module[3].register_forward_hook(meet)
    run = cv.simulate(job_of(module, sgd(module), data=datasets(4, 4)), workers=2)
    assert (run.history[0]["clients"], meeting.broken) == (2, False)


class Viewing(nn.Flatten):
    def forward(self, x):
        return x.view(x.size(0), -1)


@pytest.mark.parametrize(("flatten", "channels_last"), [(nn.Flatten, True), (Viewing, False)])
def test_channels_come_last_only_where_the_module_takes_that(flatten, channels_last):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(2, 3, 2), flatten(), nn.Linear(12, 3))
    data = [TensorDataset(torch.randn(6, 2, 3, 3), torch.arange(6) % 3)]
    job = job_of(module, sgd(module), data=data)
    assert_same_weights(cv.simulate(job).weights, expected(module, sgd, data))
    (body,) = (body for body in job.plan.program.bodies if isinstance(body, TrainingBody))
    assert body.network.channels_last is channels_last


def test_a_module_is_converted_only_for_a_run_that_repays_it(caplog, tmp_path):
    module, data = network(), datasets(*[8] * 20)
    with caplog.at_level(logging.INFO, "covey"):
        short = job_of(module, sgd(module), None, 2, data=data)
    assert "would take longer than it saves" in caplog.text
    long = job_of(module, sgd(module), None, 1000, data=data)
    assert ["in PyTorch itself" in cv.explain(job) for job in (short, long)] == [True, False]
    wide = nn.Sequential(nn.Linear(5, 4000), nn.Linear(4000, 4000), nn.Linear(4000, 3))
    assert "in PyTorch itself" in cv.explain(job_of(wide, sgd(wide), None, 1000, data=data))

    cv.simulate(short, tmp_path)  # which goes on as it began
    longer = cv.simulate(long, tmp_path, on_round=lambda record: True)
    assert_same_bits(
        longer.state, cv.simulate(job_of(module, sgd(module), None, 3, data=data)).state
    )


def test_scoring_is_not_converted_where_compiling_each_size_of_batch_would_take_longer():
    module = network(*(nn.Linear(6, 6) for _ in range(16)))
    clients = cv.data.from_clients(datasets(*range(1, 17)))
    algorithm = cv.algorithms.fedavg(cv.models.from_torch(module, F.cross_entropy), sgd(module))
    _, scoring = cv.Job(algorithm, clients, 220, cohort=1, test=clients).plans
    assert not all(body.is_traceable for body in scoring.program.bodies)


def with_hook(module):
    optimizer = sgd(module)
    optimizer.register_step_post_hook(print)
    return optimizer


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda m: sgd(network()), {}, "not in this model's module"),
        (lambda m: optim.LBFGS(m.parameters()), {}, "needs a closure"),
        (lambda m: Sign(m.parameters(), 0.1, outside=2), {}, "`outside` would be lost"),
        (lambda m: lambda r: warming_up(m, 0.1, 1), {}, "and no scheduler"),
        (with_hook, {}, "has a hook"),
        (lambda m: optim.SGD, {}, "must be an Optax optimizer"),
        (lambda m: optim.lr_scheduler.ReduceLROnPlateau(sgd(m)), {}, "needs scores"),
        (lambda m: lambda r: in_groups(m) if r > 1 else sgd(m), {"rounds": 2}, "of round 2 is not"),
        (sgd, {"drop_last": True, "batch_size": 11}, "none would train"),
        (lambda m: optim.NAdam(m.parameters()), {"make": cv.algorithms.fednova}, "steps in JAX"),
    ],
)
def test_what_would_not_train_as_written_is_refused(make, options, message):
    module = network()
    with pytest.raises(cv.CoveyError, match=message):
        job_of(module, make(module), **options)


def test_a_layer_that_is_frozen_too_late_is_refused():
    model = cv.models.from_torch(module := network(), F.cross_entropy)
    module[0].requires_grad_(False)
    with pytest.raises(cv.CoveyError, match=r"`0\.weight` was frozen"):
        cv.algorithms.fedavg(model, sgd(module))


def test_a_model_in_jax_takes_clipping_but_no_optimizer_of_pytorch():
    with pytest.raises(cv.CoveyError, match="needs a model from from_torch"):
        cv.algorithms.fedavg(linear_model(), sgd(network()))
    algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(1.0), max_grad_norm=0.01)
    weights = cv.simulate(cv.Job(algorithm, cv.data.from_clients(datasets(9)), 1)).weights
    moved = np.r_[(weights["w"] - linear_model().params["w"]).ravel(), weights["b"]]
    assert np.linalg.norm(moved) == pytest.approx(0.01, 1e-4)
