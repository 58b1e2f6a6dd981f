"""Three or more real sites mask a job's sums, and default sites run a default job."""

import asyncio

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from bench import Bench, verdict
from deployment import Deployment, at, covey, until
from helpers import (
    assert_close,
    classification,
    clients_of,
    linear_model,
    slow_except,
    with_buffers,
)
from site_code import acting

import covey as cv
from covey import aggregators as a
from covey.compiler.flows import unmasked
from covey.compiler.masking import masked
from covey.deploy.refusals import default_refusals
from covey.federation.identity import Identity
from covey.federation.messages import Cause
from covey.language.tracing import call
from covey.privacy.rings import masked_bytes
from covey.runtime.masks import Masks
from covey.runtime.submission import submission_of, terms_for, without_metrics

SGD = optax.sgd(0.1)
NAMES = ["east", "north", "south"]


def masks_of(job, quorum=None):
    return Masks(job, terms_for(job, quorum).quorum)


def with_masks(function, *types):
    program = masked(cv.federated(*types)(function).program, 3)
    return cv.federated(*types)(lambda *args: call(program, args))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_masked_mean_is_the_plain_one_to_rounding_at_any_scale(dtype):
    mean = with_masks(cv.mean, f"{{<{dtype}[5],{dtype}[4000]>}}@CLIENTS", "{int32}@CLIENTS")
    rng, weights, eps = np.random.default_rng(0), [7, 10**9, 300], np.finfo(dtype).eps
    for scale in [0, 1e-25, 1e-12, 1, 1e12, 1e25] + [1e-250, 1e250] * (dtype == "float64"):
        small = (rng.uniform(1, 2, (3, 5)) * [1e-9, -1e-3, 1, -1e3, 1e9] * scale).astype(dtype)
        large = (rng.normal(size=(3, 4000)) * scale).astype(dtype)
        found = mean(list(zip(small, large, strict=True)), weights)
        exact = [np.average(x.astype(np.longdouble), 0, weights) for x in (small, large)]
        assert (abs(found[0] - exact[0]) <= 2 * eps * abs(exact[0])).all()
        assert abs(found[1] - exact[1]).max() <= 2 * eps * abs(exact[1]).max()


def test_masked_integers_are_exact_and_overflow_is_an_error():
    total = with_masks(cv.sum, "{<int8,int64,uint64>}@CLIENTS")
    rows = [(-100, -(2**62), 2**63), (90, 2**62 + 1, 2**62), (-3, -(2**61), 5)]
    assert [int(x) for x in total(rows)] == [sum(column) for column in zip(*rows, strict=True)]
    for row in [(50, 0, 0), (0, 2**62, 0)]:
        with pytest.raises(cv.CoveyError, match="overflows its dtype"):
            total([row] * 3)


def test_a_bad_client_is_left_out_before_it_spoils_a_masked_mean():
    mean = with_masks(cv.mean, "{float32}@CLIENTS", "{float32}@CLIENTS")
    with pytest.warns(cv.CoveyWarning, match="(?s)not finite.*negative"):
        assert mean([1, np.nan, 2, 5, 6], [1, 1, 1, -1, 2]) == 15 / 4
    with pytest.raises(cv.CoveyError, match="no client with a weight above zero"):
        mean([1, 2, 3], [0, 0, 0])


def fedavg(model=None, **options):
    return cv.algorithms.fedavg(model or linear_model(), SGD, **options)


ALGORITHMS = {
    "clip": lambda: fedavg(aggregator=a.chain(a.adaptive_clip(0.1), a.mean(max_weight=7))),
    "sparsify": lambda: fedavg(aggregator=a.sparsify(0.5)),
    "newton": lambda: cv.algorithms.newton(linear_model(), l2=0.1),
    "kmeans": lambda: cv.algorithms.kmeans(np.eye(2, 5)),
    "dp_sgd": lambda: fedavg(
        privacy=cv.algorithms.dp_sgd(1.0, sample_rate=0.5, noise_multiplier=1.0, delta=1e-5)
    ),
} | {
    name: lambda name=name: getattr(cv.algorithms, name)(linear_model(), SGD)
    for name in ("fedsgd", "fedadam", "fedprox", "scaffold", "fednova", "ditto")
}


@pytest.mark.parametrize("name", slow_except(ALGORITHMS, ["clip", "sparsify"]))
def test_an_algorithm_sends_nothing_unmasked_and_gets_the_same(name):
    job = cv.Job(ALGORITHMS[name](), clients_of(6, 9, 6), 2, seed=0)
    expected, plan = cv.simulate(job), masks_of(job).plan
    assert (unmasked(plan), [x.up for x in plan.exchanges]) == ([], [()])
    job.plan = plan
    del job.compiled
    found = cv.simulate(job, masking=True)
    assert_close(found.state, expected.state, 1e-5)
    assert ("masked" in expected.history[0], found.history[0]["masked"]) == (False, True)


def test_a_large_update_takes_under_twice_float32_and_all_sums_have_the_same_sites():
    clients = cv.data.iid(classification(30, features=50_000), 3)
    scale, rest = masks_of(cv.Job(fedavg(linear_model(50_000)), clients, 1)).plan.exchanges
    assert [summand.size for summand in scale.summands] == [11]
    assert masked_bytes(rest.summands, 3) < 2 * 4 * 150_000


def test_secure_needs_no_bound_and_has_a_threshold_of_three():
    """Case 70."""
    plain, secure = (
        cv.Job(fedavg(with_buffers(), aggregator=x), clients_of(6, 6, 6), 2)
        for x in (None, a.secure())
    )
    assert (unmasked(secure.plan), secure.plan.exchanges[0].threshold) == ([], 3)
    assert_close(cv.simulate(secure).state, cv.simulate(plain).state, 1e-6)
    assert "is masked: it sends int64" in masks_of(plain).in_words()[1]


def noisy():
    return a.chain(a.clip(1.0), a.gaussian(1.0, delta=1e-5))


def uploading(state, rows):
    return state + cv.sum(cv.upload(cv.sequence_sum(rows))), {}


def training(aggregator=None, **options):
    def one_round(state, rows):
        update = cv.reduce(jnp.add, np.zeros(4, "float32"), rows)
        return {"w": state.w + a.chain(*filter(None, [aggregator]))(update)}, {}

    return cv.Job(cv.Algorithm(one_round, {"w": np.zeros(4, "float32")}), at(*NAMES), 2, **options)


@pytest.mark.parametrize(
    ("make", "quorum", "why"),
    [
        (lambda: training(masking=False), None, "masking=False"),
        (lambda: training(a.median()), None, "median must see each one"),
        (lambda: training(a.top_k(0.5)), None, "each message of top_k"),
        (lambda: training(noisy()), None, "Follow it with secure()"),
        (lambda: training(buffer=3), None, "with `buffer`"),
        (lambda: training(cohort=2), None, "3 sites in a round, and it has 2"),
        (training, 2, "a quorum of 3, and it has 2"),
        (lambda: cv.Job(cv.Algorithm(uploading, 0.0), at(*NAMES), 1), None, "cv.upload"),
    ],
)
def test_both_sides_are_told_when_an_update_is_not_masked(tmp_path, make, quorum, why):
    (told,) = masks_of(job := make(), quorum).in_words()
    assert ("The coordinator sees each site's update" in told, why in told) == (True, True)
    with Deployment(tmp_path) as federation:
        cause, review = verdict(federation, job, quorum=quorum)
    assert (cause, "The coordinator sees this site's update" in review) == (Cause.DONE, True)


def test_a_metric_that_is_left_out_is_in_no_masked_sum():
    job = cv.Job(fedavg(aggregator=a.clip(1.0)), clients_of(4, 4, 4), 1)
    both, one = (masks_of(x).plan for x in (job, without_metrics(job, ["train_loss"])))
    assert len(both.exchanges[0].masked) == len(one.exchanges[0].masked) + 1


def histogram(clients, **options):
    def statistics(rows):
        return {"cells": cv.analytics.histogram(rows, range=(0, 3), bins=3)}

    return cv.Job(cv.analytics.algorithm(statistics, **options), clients, 1)


@pytest.mark.parametrize("epsilon", [1, 400])
def test_a_review_says_what_the_site_cannot_know(tmp_path, epsilon):
    """Case 67."""
    with Deployment(tmp_path) as federation:
        cause, review = verdict(federation, histogram(at(*NAMES), epsilon=epsilon))
    order = ["Who asks", "'rows'", "cannot tell what the numbers mean"]
    order += ["(min_cell = 5) cannot be enforced", "at least 3 sites", "How long", "int64["]
    assert (cause, sorted(order, key=review.index)) == (Cause.DONE, order)
    assert ("the noise hides next to nothing" in review) is (epsilon == 400)


def test_a_site_that_does_not_mask_keeps_its_small_cells_in(tmp_path):
    async def sent(bench):
        await bench.offer(histogram(at("north", "south")))
        return await bench.do(np.arange(4.0)[None])

    with Deployment(tmp_path) as federation:
        arrays = asyncio.run(sent(Bench(federation, [0] * 20 + [1] * 20 + [2])))
    assert [[0, 20, 0, 0, 0]] in [x.tolist() for x in arrays]
    assert not any((x == 1).any() for x in arrays if x.dtype == np.int64)


def test_related_sums_need_every_site():
    """Case 68."""

    def moments(rows):
        return {"x": cv.analytics.moments(rows, lambda batch: batch[0])}

    newton, clients = cv.algorithms.newton(linear_model()), clients_of(*[4] * 5)
    secure = cv.algorithms.newton(linear_model(), aggregator=a.secure(9.0, threshold=2))
    for algorithm, rounds in ((newton, 9), (secure, 9), (cv.analytics.algorithm(moments), 1)):
        masks = masks_of(cv.Job(algorithm, clients, rounds), 3)
        thresholds = {e.settings["threshold"] for x in masks.plan.exchanges for e in x.secure_sums}
        assert (masks.quorum, thresholds) == (5, {5})
    with pytest.raises(cv.CoveyError, match="Leave `cohort` out"):
        terms_for(cv.Job(newton, clients, 9, cohort=4), None)


def test_a_rehearsal_finds_what_default_sites_would_refuse(tmp_path):
    def refusals(job):
        terms, admin = terms_for(job, None), Identity(federation.admin)
        offer = submission_of(job, "job.py", terms, {"train": "train"}, admin).offer.offer()
        return "\n".join(default_refusals(job, offer, federation.admin / "key.pem"))

    with Deployment(tmp_path) as federation:
        assert refusals(cv.Job(fedavg(), clients_of(10, 10, 10), 1)) == ""
        found = refusals(acting(cv.data.from_clients([np.ones(n, "float32") for n in (9, 10)])))
    assert "sites 0, 1 would refuse the job: it needs the Python code 'act'" in found
    assert "sites 0, 1 would refuse the job: its quorum is 2, and min_quorum is 3" in found
    assert "site 0 would refuse the job: it has 9 rows, and min_rows is 10" in found


JOB = """
import optax, covey as cv
from helpers import classification, linear_model
clients = cv.data.at_sites("rows", like=classification(2, features=700))
job = cv.Job(cv.algorithms.fedavg(linear_model(700), optax.sgd(0.1)), clients, rounds=2)
"""


def test_a_default_job_runs_masked_at_default_sites_once_approved(tmp_path):
    """Case 70."""
    rows = {name: classification(10 + i, features=700, seed=i) for i, name in enumerate(NAMES)}
    (tmp_path / "job.py").write_text(JOB)
    with Deployment(tmp_path / "federation") as federation:
        federation.start("coordinator")
        for name, (x, y) in rows.items():
            np.savez((folder := federation.enrol(name)) / "rows.npz", x=x, y=y)
            (folder / "site.toml").write_text('data = { rows = "rows.npz" }')
            federation.start(name)
        member = "--as", federation.ready().admin
        until(lambda: covey("jobs", "sites", *member)[1].count(" rows\n") == 3)
        code, out = covey("jobs", "submit", tmp_path / "job.py", *member)
        assert (code, "masked, in sums of at least 3 sites" in out) == (0, True), out
        for site in (federation.root / name for name in NAMES):
            until(lambda site=site: "covey approve" in covey("review", site)[1], pause=0.2)
            assert "only in sums" in covey("review", site)[1]
            covey("approve", site, out.split()[-1])
        run = federation.finished(out.split()[-1])
    expected = cv.simulate(cv.Job(fedavg(linear_model(700)), cv.data.from_clients(rows), 2))
    assert_close(run.weights, expected.weights, 1e-6)
    assert [record["masked"] for record in run.history] == [True, True]
    assert run.history[1]["train_loss"] == pytest.approx(expected.history[1]["train_loss"], 1e-5)
