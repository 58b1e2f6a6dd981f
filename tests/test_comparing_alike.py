"""Whether compared runs are alike: in their rows, their transforms and their model's code."""

import json
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from matplotlib import pyplot
from msgspec import structs
from torch import nn
from torch.utils.data import Dataset, Subset

import covey as cv
from covey.describing.calls import in_words
from covey.describing.code import code_digest, transforms_digest
from covey.report.charts import has_log_scale
from covey.runs.settings import settings_of

X = np.linspace(-1, 1, 120, dtype="float32")
COUNTING = cv.Algorithm(lambda n, rows: (n + 1, {"n": n + 1}), 0)


class Noisy(Dataset):
    def __init__(self, rows, noise=0.1, seed=0):
        self.rows, self.count, self.noise, self.seed = list(rows), len(rows), noise, seed

    def __len__(self):
        return self.count

    def __getitem__(self, at):
        return torch.tensor(X[self.rows[at]]) + self.noise * torch.randn(())


def run_of(job, **curves):
    """A run of the job as if it had these scores, with nothing simulated."""
    curves = curves or {"test_r2": [0.1, 0.2]}
    rows = enumerate(zip(*curves.values(), strict=True), 1)
    history = [{"round": at, **dict(zip(curves, row, strict=True))} for at, row in rows]
    return cv.Run(history, (), (), {}, {}, {}, _settings=settings_of(job, "simulation"))


def on(clients, seed=0, **curves):
    return run_of(cv.Job(COUNTING, clients, 2, seed=seed), **curves)


def with_(run, job=None, **settings):
    """The run with other things on record."""
    stored = run._settings
    return replace(run, _settings=structs.replace(stored, job=stored.job | (job or {}), **settings))


def test_a_mean_is_of_as_many_rows_but_for_the_rounding_of_a_split():
    runs = [on(cv.data.iid(X[:n], 2, seed=s), s) for s, n in enumerate([120, 30, 120, 119])]
    means = cv.compare(runs, mean=True)
    expected = {f"run, {rows} training rows": n for rows, n in [(120, 2), (30, 1), (119, 1)]}
    assert means.table["seeds"].to_dict() == expected
    assert means.differences["training rows"].tolist() == ["120", "30", "119"]
    assert "each line's own seeds (0, 2; 1; 3)" in repr(means)
    assert "Not compared between seeds: the values in their rows." in repr(means)
    parts = [cv.data.quantity_skew(X, 8, 1.0, seed=s).split(0.25, seed=s)[0] for s in range(4)]
    assert len({each.sizes.sum() for each in parts}) > 1
    assert cv.compare(map(on, parts, range(4)), mean=True).table["seeds"].tolist() == [4]


def test_a_mean_is_of_the_same_transforms(tmp_path):
    noises = enumerate([0.1, 3.0, 0.1])
    runs = [on(cv.data.iid(Noisy(range(8), x), 2, seed=s), s) for s, x in noises]
    means = cv.compare(runs, mean=True)
    assert means.table["seeds"].tolist() == [2, 1]
    assert means.differences["transforms differ"].tolist() == ["A", "B"]
    older = cv.compare([runs[0], with_(runs[1], rows=None, transforms="")], mean=True)
    older.save(tmp_path / "page.html")
    for text in (repr(older), older._repr_html_(), (tmp_path / "page.html").read_text()):
        assert "rows, how many rows they have, their transforms." in text
        assert "--score" not in text


def test_transforms_are_hashed_without_the_rows_that_a_seed_chooses():
    usual = transforms_digest([Noisy(range(3))])
    assert usual == transforms_digest([Noisy([5, 7], seed=1), Subset(Noisy(range(50)), [1, 4])])
    assert usual == transforms_digest([(X[:3], Noisy(range(3)))])
    assert usual != transforms_digest([Subset(Noisy(range(3), 0.2), [0])])

    def layered(*layers):
        (data := Noisy(range(3))).transform = nn.Sequential(*layers)
        return transforms_digest([data])

    found = [layered(nn.Dropout(0.1)), layered(nn.Dropout(0.2)), layered(nn.AlphaDropout(0.1))]
    assert len({usual, "", *found}) == 5
    assert found[0] == layered(nn.Dropout(0.1))


def test_a_run_from_before_rows_were_recorded_resumes(tmp_path):
    clients = cv.data.iid(X, 2)
    cv.simulate(cv.Job(COUNTING, clients, 1), tmp_path)
    stored = json.loads((path := tmp_path / "run.json").read_text())
    for name in ("rows", "transforms", "partition_seeds", "model_code"):
        del stored[name]
    path.write_text(json.dumps(stored))
    assert len(cv.simulate(cv.Job(COUNTING, clients, 2), tmp_path).history) == 2


def test_another_optimizer_does_not_hide_another_model():
    def run(rate, act):
        model = cv.models.from_jax(np.float32(1), lambda w, x: act(w * x), optax.l2_loss)
        algorithm = cv.algorithms.fedavg(model, optax.sgd(rate))
        return run_of(cv.Job(algorithm, cv.data.iid((X, X), 2), 2))

    a, b, c = run(0.1, jnp.sin), run(0.3, jnp.sin), run(0.3, jnp.tanh)
    assert list(cv.compare([a, b]).differences) == ["optimizer"]
    assert "may hide other differences" in repr(cv.compare([a, b]))
    assert list(cv.compare([a, c]).differences) == ["optimizer", "model's code differs"]


def test_a_models_code_has_the_texts_that_look_like_paths():
    def digest(name):
        return code_digest(model=lambda x: (x, name))

    assert digest("a/small") == digest("a/small") != digest("a/large")


def test_a_module_has_the_same_code_under_every_seed():
    class Net(nn.Module):
        def __init__(self, act):
            super().__init__()
            self.layer, self.act = nn.Linear(2, 2), act

        def forward(self, x):
            return getattr(torch, self.act)(self.layer(x))

    nets = Net("relu"), Net("relu").eval(), Net("tanh")
    a, b, c = (cv.models.from_torch(net, nn.MSELoss()).code for net in nets)
    assert "" != a == b != c


@pytest.mark.parametrize("purpose", ["test", "validation"])
def test_scores_of_different_rows_are_always_pointed_out(purpose):
    usual, said = on(cv.data.iid(X, 2)), f"the {purpose} scores are of different rows"

    def run(n, rows, seed=0):
        return with_(usual, {"settings": {"n": n}, f"{purpose}_data": rows, "seed": seed})

    comparison = cv.compare([run(1, "a"), run(2, "b"), run(3, "a")])
    assert f"{said}: [n 1; n 3] against [n 2]" in repr(comparison)
    assert comparison.differences[f"{purpose} data differs"].tolist() == ["A", "B", "A"]
    assert said not in repr(cv.compare([run(1, "a"), run(2, "a")]))
    seeds = [run(1, "a"), run(1, "b", 1), run(2, "a")]
    assert said not in repr(cv.compare([*seeds, run(2, "b", 1)], mean=True))
    assert said in repr(cv.compare([*seeds, run(2, "c", 1)], mean=True))


@pytest.mark.parametrize("bad", [[-263, -9e9], [-263, None], [0.0, 0.0]])
def test_a_run_that_never_improves_does_not_set_the_target(bad):
    usual = on(cv.data.iid(X, 2), test_r2=[0.5, 0.75])
    diverged = on(cv.data.iid(X, 2), test_r2=bad)
    text = repr(cv.compare({"good": usual, "bad": diverged}))
    assert all(each in text for each in ("To reach test R² 0.75", "never", "that ever improve"))
    assert cv.compare([diverged]).table["rounds_to_target"].tolist() == [1]


def test_a_partitions_seed_and_a_rehearsal_are_named():
    a, b = (on(cv.data.iid(X, 2, seed=seed)) for seed in (0, 5))
    assert cv.compare([a, b]).differences.to_dict("list") == {"partition seed": ["0", "5"]}
    with pytest.raises(cv.CoveyError, match="though their partition seed differs"):
        cv.compare([a, b], mean=True)
    rehearsed = with_(a, {"place": "sites"})
    rehearsed._settings.is_rehearsal = True
    assert cv.compare([a, rehearsed]).table.index.tolist() == ["simulation", "rehearsal"]


def test_numbers_are_shown_without_the_error_of_their_arithmetic():
    assert in_words([0.1 * 0.1 * 0.1, np.float32(0.1), 1e-8, 2.0]) == "[0.001, 0.1, 1e-08, 2]"


def test_a_figure_has_a_log_scale_where_a_page_has():
    for first, scale in [(19, "linear"), (20, "log")]:
        figure = cv.compare([on(cv.data.iid(X, 2), test_loss=[first, 1])]).plot()
        assert figure.axes[0].get_yscale() == scale
        assert has_log_scale("Test loss", 1, first) == (scale == "log")
    pyplot.close("all")
