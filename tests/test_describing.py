"""What a run records of its optimizers, steps and model."""

import numpy as np
import optax
import pytest
import torch
from helpers import classification, clients_of, linear_model
from torch import nn

import covey as cv
from covey.describing.calls import in_words, shortened
from covey.runs.settings import continued, settings_of

a = cv.aggregators


@pytest.mark.parametrize(
    "call",
    [
        "sgd(learning_rate=0.03713)",
        "sgd(learning_rate=0.1, momentum=0.9, nesterov=True)",
        "adam(learning_rate=0.001, b1=0.8)",
        "adamw(learning_rate=0.001, weight_decay=0.1)",
        "lamb(learning_rate=0.1)",
        "rmsprop(learning_rate=0.1, decay=0.8, momentum=0.5)",
        "chain(identity(), scale(step_size=-0.1), scale(step_size=2))",
        "chain(clip_by_global_norm(max_norm=1), sgd(learning_rate=constant_schedule(value=0.2)))",
        "sgd(learning_rate=cosine_decay_schedule(init_value=0.1, decay_steps=50))",
        "sgd(learning_rate=linear_schedule(init_value=0.1, end_value=0, transition_steps=5))",
        "adamw(learning_rate=warmup_cosine_decay_schedule(init_value=0, peak_value=0.1, "
        "warmup_steps=10, decay_steps=100, end_value=0.003))",
        "inject_hyperparams(sgd)(learning_rate=0.5)",
        "MultiSteps(adam(learning_rate=0.1), every_k_schedule=4)",
        "partition(transforms={'a': sgd(learning_rate=0.1), 'b': set_to_zero()}, "
        "param_labels={'w': 'a'})",
    ],
)
def test_an_optax_optimizer_is_recorded_as_it_was_written(call):
    assert in_words(eval(call, dict(vars(optax)))) == call


def test_what_cannot_be_known_is_not_guessed_and_secrets_stay_out():
    class Own(a.Step):
        def __init__(self, bound, address, seed, rows):
            self.bound, self.address, self.seed, self.rows = bound, address, seed, rows

        def apply(self, update, weight, state):
            return update, None, {}

    mixed = optax.GradientTransformation(optax.trace(0.5).init, optax.scale_by_adam(b1=0.5).update)
    for value, expected in [
        (mixed, "scale_by_adam(…)"),
        (optax.GradientTransformation(optax.sgd(1).init, lambda *x: x), "your own optimizer"),
        (optax.sgd(lambda count: 0.1), "sgd(learning_rate=a function)"),
        (optax.add_noise(0.1, 0.5, key=12345), "add_noise(eta=0.1, gamma=0.5)"),
        (optax.scale(np.float32([7, 8])), "scale(step_size=an array of shape (2,))"),
        (Own(2.5, "https://me:secret@host", 12345, np.ones(3)), "Own(bound=2.5)"),
    ]:
        assert in_words(value) == expected
    long = {shortened("x" * 5000 + end) for end in "ab"}
    assert list(map(len, long)) == [999, 999]


def arguments_of(algorithm, rounds=3, **options):
    return cv.Job(algorithm, clients_of(4, 4), rounds, **options).description.arguments


def test_an_algorithm_records_its_arguments():
    options = {"aggregator": a.chain(a.adaptive_clip(2, rate=0.5), a.median()), "drop_last": True}
    options |= {"download": a.bfloat16(), "batch_size": 2}
    by_round = cv.algorithms.fedadam(linear_model(), lambda n: optax.sgd(1 / n), b1=0.5, **options)
    expected = {
        "algorithm": "fedadam(server_rate=0.01, b1=0.5, b2=0.99, tau=0.001)",
        "optimizer": "sgd(learning_rate=1) in round 1, sgd(learning_rate=0.25) in round 4",
        "aggregator": "adaptive_clip(start=2, quantile=0.8, rate=0.5), median()",
        "download": "bfloat16()",
        "drop_last": "True",
        "faults": "faults(share=0.5, kind='flip', scale=3)",
    }
    found = arguments_of(by_round, 4, faults=a.faults(0.5, scale=3))
    assert {name: x for name, x in found.items() if name not in ("model", "loss")} == expected
    found = arguments_of(cv.algorithms.fedsgd(linear_model(), optax.adam(0.1)))
    assert (found["server_optimizer"], found.get("optimizer")) == ("adam(learning_rate=0.1)", None)


@pytest.mark.slow
def test_dittos_second_training_is_no_difference_in_batches():
    made = (cv.algorithms.fedavg, cv.algorithms.ditto)
    jobs = (cv.Job(each(linear_model(), optax.sgd(0.1)), clients_of(4), 1) for each in made)
    assert list(cv.compare(list(map(cv.simulate, jobs))).differences.columns) == ["algorithm"]


def test_a_pytorch_job_records_its_layers_groups_and_scheduler():
    module = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.25), nn.Linear(3, 2, bias=False))
    model = cv.models.from_torch(module, nn.CrossEntropyLoss(label_smoothing=0.1))
    assert model.described == {
        "model": "Sequential, 21 trained parameters",
        "layers": "Linear(in_features=4, out_features=3, bias=True), Dropout(p=0.25, "
        "inplace=False), Linear(in_features=3, out_features=2, bias=False)",
        "loss": "CrossEntropyLoss(label_smoothing=0.1)",
    }
    groups = [{"params": module[0].parameters()}, {"params": module[2].parameters(), "lr": 0.5}]
    algorithm = cv.algorithms.fedavg(model, torch.optim.AdamW(groups, betas=(0.5, 0.6)))
    assert algorithm._arguments(3)["optimizer"] == (
        "AdamW(lr=0.001, betas=(0.5, 0.6)) for 0.weight, 0.bias; "
        "AdamW(lr=0.5, betas=(0.5, 0.6)) for 2.weight"
    )
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(module.parameters(), 1), 2, 0.5)
    server = torch.optim.SGD(module.parameters(), 2, momentum=0.9)
    assert cv.algorithms.fedavg(model, scheduler, server_optimizer=server)._arguments(5) == {
        "optimizer": "SGD(lr=1) in round 1, SGD(lr=0.25) in round 5",
        "scheduler": "StepLR(step_size=2, gamma=0.5)",
        "server_optimizer": "SGD(lr=2, momentum=0.9)",
    }


def test_a_changed_optimizer_is_named_in_a_refusal_and_remembered_if_accepted():
    old, new = (
        settings_of(
            cv.Job(cv.algorithms.fedavg(linear_model(), optax.sgd(rate)), clients_of(4), 9),
            "simulation",
        )
        for rate in (1, 2)
    )
    with pytest.raises(cv.CoveyError, match=r"optimizer: sgd\(learning_rate=1\), now sgd\(learn"):
        continued(old, new, 4, "here")
    resumed = continued(old, new, 4, "here", accept_changes=True)
    assert [resumed.arguments_of(rounds)["optimizer"] for rounds in (4, 5)] == [
        "sgd(learning_rate=1)",
        "sgd(learning_rate=1) until round 4, then sgd(learning_rate=2)",
    ]


def test_a_module_that_pytorch_runs_is_the_same_code_under_any_first_weights():
    def code_of(seed, frozen=0.0):
        torch.manual_seed(seed)
        module = nn.Linear(classification(1)[0].shape[1], 3)
        nn.init.constant_(module.bias.requires_grad_(False), frozen)
        model = cv.models.from_torch(module, nn.CrossEntropyLoss(), native=True)
        job = cv.Job(cv.algorithms.fedavg(model, optax.sgd(0.1)), clients_of(4), 1, seed=seed)
        return settings_of(job, "simulation").code_of(1)

    assert code_of(0) == code_of(1) != code_of(0, frozen=1.0)
