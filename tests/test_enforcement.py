"""A site proves from a plan that its rows leave only masked or noised, and keeps its own ledger."""

import asyncio
import math

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import optax
import pytest
from bench import Bench, verdict
from deployment import Deployment, at, covey
from helpers import clients_of

import covey as cv
from covey import aggregators as a
from covey.compiler import compile_program
from covey.compiler.flows import prove, timing_leaks
from covey.federation.identity import PEM, Identity
from covey.federation.messages import Cause
from covey.language import mechanisms
from covey.language.values import current_builder
from covey.privacy.masker import Masker
from covey.privacy.noise import share_grid
from covey.privacy.protocol import Advert, Agreement, MaskingStep, place_of
from covey.privacy.unmasker import Unmasker
from covey.runtime.submission import terms_for, without_metrics

NAMES = "north", "south"


@pytest.fixture
def federation(tmp_path):
    with Deployment(tmp_path) as deployment:
        yield deployment


def budget(epsilon=10.0, **more):
    return {
        "data": {"rows": {"file": "rows.npy", "budget": {"epsilon": epsilon, "delta": 1e-5} | more}}
    }


def job_of(one_round, **options):
    """A hostile author calls the mechanisms directly, and so is refused by no job."""

    def round(state, own, rows):
        result = one_round(own, rows, cv.reduce(jnp.add, np.zeros(2000, "float32"), rows))
        return state, *result

    algorithm = cv.Algorithm(round, 0, client_state=np.zeros(2000, "float32"))
    return cv.Job(algorithm, at(*NAMES), 9, **options)


def shares(vector, multiplier=2.0):
    return mechanisms.noisy_secure_sum(vector, 1.0, multiplier, 2)


def steps(rows, first=None, args=(), of=jnp.abs, then=jnp.abs):
    def of_row(state, row, args, key):
        return jnp.full(2000, of(row)) + sum(args)

    first = cv.value(np.zeros(2000, "float32"), cv.CLIENTS) if first is None else first
    settings = {"bound": 1.0, "multiplier": 2.0, "rate": 0.5, "steps": 4}
    return mechanisms.noisy_steps(
        of_row, lambda s, g, n, _: then(s) * 0 + s + g, first, rows, args, **settings
    )


def summed_twice(own, rows, total):
    shares(total)
    (share,) = (e for e in current_builder().equations if e.intrinsic.name == "noisy_share")
    codes = cv.Value(share.results[0].type, share.results)
    return own, {
        "a": cv.secure_sum(codes, bound=99, threshold=2),
        "b": cv.secure_sum(codes, bound=98),
    }


def each_row_twice(own, rows, total):
    return own, {"a": cv.sum(steps(cv.sequence_map(jnp.sum, cv.batches(rows, 1, epochs=2))))}


def checking(own, rows, total):
    cv.require(total[0] < 3, "it is not the site that I look for")
    return own, {"a": shares(total)}


def hanging(own, rows, total):
    def wait(total):
        return jax.jit(lambda t: jax.lax.while_loop(lambda x: x[0] == 3, jnp.abs, t))(total)

    return own, {"a": shares(cv.map(wait, total))}


def branching(row):
    return jax.lax.fori_loop(0, 3, lambda _, x: jax.lax.cond(x > 0, jnp.sin, jnp.cos, x), row)


AS_IT_IS, NO_NOISE = "which comes of the rows, as it is", "a secure sum has values without noise"
PLANS = {
    "shares": (lambda own, rows, total: (total, {"a": shares(total + own)}), None),
    "steps": (lambda own, rows, total: (steps(rows, own), {"a": cv.sum(own)}), None),
    "a second output": (lambda own, rows, t: (own, {"a": shares(t), "b": cv.sum(t)}), AS_IT_IS),
    "a metric": (lambda own, rows, t: (own, {"a": cv.mean(steps(rows), t[0])}), AS_IT_IS),
    "a failure": (checking, "the rows decide whether a requirement is met"),
    "the state": (lambda own, rows, t: (t, {"a": shares(t), "b": cv.sum(own)}), AS_IT_IS),
    "masking alone": (
        lambda own, rows, t: (own, {"a": cv.secure_sum((t[0] > 0) * 1, bound=1)}),
        NO_NOISE,
    ),
    "central noise": (lambda o, r, t: (o, {"a": mechanisms.noisy_sum(t, 1.0, 9.0, 1)}), AS_IT_IS),
    "a select's keys": (
        lambda o, r, t: (
            o,
            {"a": shares(cv.select(np.ones((2, 1), "float32"), cv.map(jnp.int32, t[:1])))},
        ),
        "it sends int32[1]",
    ),
    "steps from raw values": (lambda own, rows, t: (own, {"a": cv.sum(steps(rows, t))}), AS_IT_IS),
    "steps with a raw context": (
        lambda o, rows, t: (o, {"a": cv.sum(steps(rows, o, (t,)))}),
        AS_IT_IS,
    ),
    "a loop that hangs": (hanging, "the rows decide a branch or a loop in `wait`"),
    "a slow branch": (lambda o, r, t: (o, {"a": cv.sum(steps(r, of=branching))}), "its time tells"),
    "a slow step on raw values": (
        lambda o, r, t: (steps(r, t, then=lambda s: branching(s[0])), {}),
        "its time tells",
    ),
    "each row twice": (each_row_twice, AS_IT_IS),
    "a share in two sums": (summed_twice, NO_NOISE),
}


@pytest.mark.parametrize("name", PLANS)
def test_no_plan_goes_round_a_budget(federation, name):
    one_round, words = PLANS[name]
    cause, review = verdict(federation, job_of(one_round), settings=budget())
    assert cause is (Cause.UNPROTECTED if words else Cause.DONE), review
    assert (words or "own noise covers all that leaves") in review


def test_a_pytorch_model_with_loops_and_dropout_passes_under_either_noise():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.drop = torch.nn.LSTM(1, 3, batch_first=True), torch.nn.Dropout(0.1)
            self.register_buffer("scale", torch.ones(3))

        def forward(self, x):
            return self.drop(self.lstm(x[..., None])[0][:, -1]) * self.scale

    model, noise = (
        cv.models.from_torch(Net(), torch.nn.functional.cross_entropy),
        {"noise_multiplier": 1.0, "delta": 1e-5},
    )
    for options in (
        {"privacy": cv.algorithms.dp_sgd(1.0, sample_rate=0.5, **noise)},
        {"aggregator": a.chain(a.clip(1), a.gaussian(**noise), a.secure()), "local_buffers": True},
    ):
        job = cv.Job(cv.algorithms.fedavg(model, optax.adam(0.1), **options), clients_of(4, 4), 1)
        plan = cv.wire.loads(cv.wire.dumps(job.for_sites().plan))
        proof = prove(plan, "row")
        assert (proof.leaks, timing_leaks(plan, proof.raw), len(proof.charges)) == ([], [], 1)


def test_scores_cannot_carry_out_what_a_budget_keeps_in(federation):
    like = np.ones((2, 1), "float32"), np.ones(2, "float32")
    rows = cv.data.at_sites("rows", like, sites=NAMES)
    model = cv.models.from_jax(np.ones(1, "float32"), lambda w, x: x @ w, optax.l2_loss)

    def one_round(state, own, rows):
        return state, cv.reduce(lambda s, row: s + row[0], own, rows), {}

    algorithm = cv.Algorithm(
        one_round,
        {"params": model.params},
        client_state=model.params,
        model=model,
        own_weights=lambda weights, own: weights | {"params": own},
    )
    job = cv.Job(algorithm, rows, 1, test=cv.data.at_sites("free", like, sites=NAMES))
    np.savez(federation.root / "a.npz", x=np.ones((2, 1), "float32"), y=np.ones(2, "float32"))
    guarded = budget()["data"]["rows"] | {"file": "../a.npz"}
    for data, words in (
        ({"rows": guarded, "free": "../a.npz"}, "depend on a state that comes of these rows"),
        ({"rows": "../a.npz", "free": guarded}, "it sends scores of the client's own rows"),
    ):
        cause, review = verdict(federation, job, settings={"data": data})
        assert (cause, words in review.split("\n\n")[-2]) == (Cause.UNPROTECTED, True)


def with_test(scores, data_set="rows", sites=NAMES):
    """Gives an offer a test plan that no `cv.Job` would build."""
    types = "int32@SERVER", "{float32[2000]}@CLIENTS", "{float32*}@CLIENTS"
    plan = bytes(cv.wire.dumps(compile_program(cv.federated(*types)(scores).program)))

    def change(offer):
        test = msgspec.structs.replace(
            offer.parts["train"], plan=plan, data_set=data_set, sites=list(sites)
        )
        return msgspec.structs.replace(offer, parts=offer.parts | {"test": test})

    return change


@cv.python("float32[2000]", returns="float32[2000]")
def remembers(vector, seen=[]):  # noqa: B006
    seen.append(vector)
    return seen[0]


def of_the_state(state, own, rows):
    return cv.zip({"mean": cv.map(jnp.mean, own)})


def of_python(state, own, rows):
    return cv.zip({"mean": cv.map(jnp.mean, cv.map(remembers, own))})


def keeping(own, rows, total):
    return total, {"a": shares(total)}


def forgetting(own, rows, total):
    return own, {"a": shares(total)}


def through_python(own, rows, total):
    return own, {"a": shares(cv.map(remembers, total))}


@pytest.mark.parametrize("data_set", ["rows", "free"])
@pytest.mark.parametrize(
    ("training", "scores", "words"),
    [
        (keeping, of_the_state, "its scores depend on a state that comes of these rows"),
        (through_python, of_python, "both run Python code"),
        (forgetting, of_the_state, None),
    ],
)
def test_a_proof_covers_what_training_leaves_for_a_test(
    federation, training, scores, words, data_set
):
    free = {"data": {"rows": "rows.npy", "free": "rows.npy"}, "python": {"remembers": __file__}}
    guarded = free | {"data": free["data"] | budget()["data"]}
    job, change = job_of(training), with_test(scores, data_set)
    for settings, policy, refusal in (
        (free, {"secure_threshold": 2}, Cause.UNMASKED),
        (guarded, {}, Cause.UNPROTECTED),
        (free, {}, Cause.DONE),
    ):
        cause, review = verdict(federation, job, settings=settings, policy=policy, change=change)
        review = review.split("\n\n")[-2]
        assert cause is (refusal if words else Cause.DONE)
        assert cause is Cause.DONE or words in review
        assert ["only in sums" in review, "noise covers all" in review] == [not words] * 2


def test_a_test_at_other_sites_is_no_route_from_this_one(federation):
    change, policy = with_test(of_the_state, sites=["south"]), {"secure_threshold": 2}
    assert verdict(federation, job_of(keeping), change=change, policy=policy)[0] is Cause.DONE


def test_the_review_adds_up_what_training_and_scoring_cost_one_data_set(federation):
    job = job_of(lambda own, rows, total: (own, {"a": cv.sum(steps(rows))}))
    change = with_test(lambda state, own, rows: cv.zip({"a": steps(rows)}))
    both = [
        cv.privacy.epsilon(noise_multiplier=2, delta=1e-5, steps=2 * 4 * rounds, sample_rate=0.5)
        for rounds in (1, 2, 9)
    ]
    _, review = verdict(federation, job, settings=budget(both[1] + 0.01), change=change)
    assert f"All the rounds cost a row epsilon {both[2]:.4g}" in review
    assert "Only 2 of the job's 9 further rounds fit" in review
    assert (
        verdict(federation, job, settings=budget(both[0] - 0.01), change=change)[0] is Cause.BUDGET
    )


@pytest.mark.parametrize(("least", "told"), [(0, 2), (2, None)])
def test_where_sums_are_demanded_a_failed_check_does_not_spell_out_a_value(federation, least, told):
    def guessing(own, rows, total):
        for guess in range(1, 6):
            cv.require(total[0] != guess, f"the total is {guess}")
        return forgetting(own, rows, total)

    async def report():
        bench = Bench(federation, [1, 2], policy={"secure_threshold": least})
        await bench.offer(job_of(guessing))
        assert await bench.do() is Cause.UNMET
        return bench.report, covey("review", bench.settings.folder)[1]

    sent, review = asyncio.run(report())
    assert (sent.requirement, "at which of its checks" in review) == (told, told is not None)


def test_a_test_plan_cannot_fill_a_secure_sum_with_zeros(federation):
    def scores(state, own, rows):
        return cv.zip({"a": cv.broadcast(cv.secure_sum(cv.value(0, cv.CLIENTS), bound=1))})

    cause, review = verdict(federation, job_of(PLANS["shares"][0]), change=with_test(scores))
    assert (cause, "its test sends more than its scores" in review) == (Cause.MALFORMED, True)


def test_a_policy_can_demand_secure_sums_among_so_many(federation):
    masked = job_of(lambda own, rows, total: (total, {"a": a.chain(a.secure(9.0))(own)}))
    for job, least, cause, words in (
        (masked, 2, Cause.DONE, "reaches the coordinator only in sums"),
        (masked, 3, Cause.UNMASKED, "threshold is 2, and secure_threshold is 3"),
        (job_of(PLANS["the state"][0]), 2, Cause.UNMASKED, AS_IT_IS),
    ):
        found, review = verdict(federation, job, policy={"secure_threshold": least})
        assert (found, words in review.split("\n\n")[-2]) == (cause, True)


def test_the_ledger_charges_redone_rounds_and_outlives_jobs_and_restarts(federation):
    job = job_of(PLANS["shares"][0], cohort=2, sampling="poisson")
    own = 2 / math.sqrt(2)  # of two shares, the other site knows one
    after = [cv.privacy.epsilon(noise_multiplier=own, delta=1e-5, steps=n) for n in range(1, 5)]

    async def tries(count, first_id):
        bench = Bench(federation, **budget(after[2] + 0.01, unit="site"))
        await bench.offer(job)
        return [await bench.do(round=1, id=f"{first_id + i:032x}") for i in range(count)]

    assert [type(sent) for sent in asyncio.run(tries(2, 0))] == [Advert, Advert]
    third, fourth = asyncio.run(tries(2, 10))
    cause, review = verdict(federation, job, settings=budget(after[2] + 0.01, unit="site"))
    assert (cause, f"has spent epsilon {after[2]:.4g}" in review) == (Cause.BUDGET, True)
    assert (type(third), fourth) == (Advert, Cause.BUDGET)
    out = covey("history", federation.root / "north")[1]
    assert f"has spent epsilon {after[2]:.4g} of" in out
    assert f"it would take `rows` to epsilon {after[3]:.4g}" in out

    federation.add_site("north", **budget())  # one row can move an update twice as far
    doubled = cv.privacy.epsilon(noise_multiplier=own / 2, delta=1e-5, steps=3)
    assert f"epsilon {doubled:.4g} of" in covey("history", federation.root / "north")[1]


def test_dp_sgd_at_a_site_draws_from_no_seed_and_earns_its_own_sampling(federation):
    job = job_of(lambda own, rows, total: (own, {"a": cv.sum(steps(rows))}))

    async def run():
        bench = Bench(federation, [0, 0], **budget())
        await bench.offer(job)
        return await bench.do(), await bench.do()

    (first,), (second,) = asyncio.run(run())
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.15
    assert first.std() == pytest.approx(2 * math.sqrt(4), rel=0.1)
    spent = cv.privacy.epsilon(noise_multiplier=2, delta=1e-5, steps=8, sample_rate=0.5)
    assert f"epsilon {spent:.4g} of" in covey("history", federation.root / "north")[1]
    assert verdict(federation, job, settings=budget(unit="site"))[0] is Cause.UNPROTECTED


class Pair:
    """The bench's site and one more, in a secure sum whose coordinator is this object."""

    def __init__(self, bench, south):
        exchange = bench.plan.exchanges[0]
        place = place_of(bench.job.permitted().hash, "train", 1, 0)
        agreement = Agreement(place, exchange.summands, exchange.threshold, lambda *_: True)
        identity, zeros = Identity(south), [np.zeros(s.size) for s in exchange.summands]
        sign = lambda data: (identity.member.certificate.public_bytes(PEM), identity.sign(data))  # noqa: E731
        self.bench, self.server = bench, Unmasker(agreement)
        self.south = Masker("south", zeros, agreement, sign, False)

    async def until(self, last=MaskingStep.UNMASK):
        """The site's last answer."""
        server, self.first = self.server, f"{self.bench.tasks + 99:032x}"
        answer = await self.bench.do(id=self.first)
        server.hear("south", self.south.advert)
        while not isinstance(answer, Cause):
            server.hear("north", answer[-1] if server.step is MaskingStep.MASK else answer)
            if server.step is last:
                break
            server.advance()
            server.hear("south", self.south.answer(server.question("south")))
            answer = await self.ask()
        return answer

    def ask(self):
        server = self.server
        return self.bench.do(server.question("north"), after=self.first, step=server.step)


@cv.python("float32[2000]", returns="float32[2000]")
def fails_on_three(total):
    assert total[0] != 3
    return total


def test_code_that_fails_on_the_rows_sends_noise_like_any_other(federation):
    job = job_of(lambda own, rows, total: (own, {"a": shares(cv.map(fails_on_three, total), 0.1)}))
    south, (steps, zero) = federation.enrol("south"), share_grid(0.1 / math.sqrt(2))

    async def sent(rows):
        bench = Bench(
            federation, rows, **budget(500, unit="site"), python={"fails_on_three": __file__}
        )
        bench.tasks = 100 * sum(rows)
        await bench.offer(job)
        await (pair := Pair(bench, south)).until()
        return (max(pair.server.totals(), key=len) - zero) / steps

    usual, failed = asyncio.run(sent([1, 1])), asyncio.run(sent([1, 2]))
    assert [usual.mean(), failed.mean()] == pytest.approx([2000**-0.5, 0], abs=0.01)
    assert [usual.std(), failed.std()] == pytest.approx([0.1 / math.sqrt(2)] * 2, rel=0.1)


def test_a_site_masks_only_with_its_roster_and_never_answers_twice(federation):
    job = job_of(
        lambda own, rows, total: (own, {"a": cv.secure_sum(cv.map(jnp.int32, total), bound=9)})
    )
    south = federation.enrol("south")
    (federation.root / "roster.pem").write_bytes((south / "certificate.pem").read_bytes())
    federation.authority.revoke("south")
    south.rename(pinned := federation.root / "pinned")
    impostor = federation.enrol("south")  # whom the authority made

    async def run():
        bench = Bench(federation, policy={"roster": "../roster.pem"})
        await bench.offer(job)
        assert await Pair(bench, impostor).until() is Cause.MASKING
        assert await Pair(bench, federation.admin).until() is Cause.MASKING
        assert bench.history.tasks(1)[0]["cause"] == Cause.MASKING

        pair = Pair(bench, pinned)
        await pair.until()
        assert set(pair.server.totals()[0]) == {3}
        assert await pair.ask() is Cause.MASKING

        pair = Pair(bench, pinned)
        await pair.until(MaskingStep.MASK)
        pair.server.advance()
        assert {path.suffix for path in bench.job.files.folder.iterdir()} == {".covey", ".kept"}
        await bench.restart()
        assert await pair.ask() is Cause.STOPPED

    asyncio.run(run())
    assert verdict(federation, job, policy={"roster": "certificate.pem"})[0] is Cause.ROSTER


def test_terms_that_would_undo_a_guarantee_are_refused_and_leaving_out_a_metric_keeps_it():
    aggregator = a.chain(a.adaptive_clip(), a.gaussian(epsilon=3, delta=1e-5))
    algorithm = cv.Algorithm(
        lambda s, r: ({"w": aggregator(cv.reduce(jnp.add, 0.0, r))}, {}), {"w": 0.0}
    )
    job = cv.Job(algorithm, at(*"abcdef"), 2, cohort=4, sampling="poisson")
    assert terms_for(job, None).quorum == 1
    with pytest.raises(cv.CoveyError, match="a skipped round would show"):
        terms_for(job, 2)
    with pytest.raises(cv.CoveyError, match="no site may take the place"):
        terms_for(job, None, over_selection=2)
    assert without_metrics(job, ["clip_bound"]).guarantee == job.guarantee
