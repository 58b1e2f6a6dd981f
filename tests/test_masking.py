"""The masking protocol's two state machines, with members that drop and a coordinator that lies."""

import hashlib
import itertools

import numpy as np
import pytest
import scipy.stats
from msgspec.structs import replace

from covey.privacy import protocol
from covey.privacy.masker import Masker
from covey.privacy.noise import Stream
from covey.privacy.protocol import (
    Abort,
    Agreement,
    Boxes,
    MaskingStep,
    Members,
    Survivors,
    graph_of,
)
from covey.privacy.rings import Ring, Summand
from covey.privacy.unmasker import MaskedSum, Unmasker


def signature(name, data):
    return hashlib.sha256(name.encode() + data).digest()


class Run:
    """Member i has the input [i, i * i]."""

    def __init__(self, size=5, threshold=3, summands=None, inputs=None, place="here", full=False):
        summands = summands or [Summand(2, size * size, False)]
        inputs = inputs or [[np.array([i, i * i])] for i in range(size)]
        agreement = Agreement(place, summands, threshold, lambda n, _, s, d: s == signature(n, d))
        self.server, self.members, self.heard = Unmasker(agreement), {}, {}
        for name, vectors in zip(map(str, range(size)), inputs, strict=True):
            sign = lambda data, name=name: (b"", signature(name, data))  # noqa: E731
            self.members[name] = Masker(name, vectors, agreement, sign, full)

    def until(self, last=MaskingStep.UNMASK, gone=None):
        """Takes the steps up to `last`. `gone` has the step from which a member is silent."""
        server, gone = self.server, gone or {}
        for name in self.members.keys() - {n for n in gone if not gone[n]}:
            server.hear(name, self.members[name].advert)
        while server.step < last:
            server.advance()
            for name in (name for name in server.asked if gone.get(name, 9) > server.step):
                answer = self.members[name].answer(server.question(name))
                self.heard[server.step, name] = answer
                server.hear(name, answer)
        return self

    def ask(self, name, survivors, confirmers=None):
        """A member's answer on these survivors, with the seals that it was sent by `confirmers`."""
        seals = confirmers and {n: b.by_name[name] for n, b in confirmers.items() if n != name}
        given = None if confirmers is None else Boxes(dict(seals))
        return self.members[name].answer(Survivors(list(survivors), given))


@pytest.mark.parametrize("steps", list(itertools.combinations_with_replacement(MaskingStep, 2)))
def test_two_members_may_drop_at_any_steps(steps):
    gone = dict(zip("41", steps, strict=True))
    counted = [i for i in range(5) if gone.get(str(i), 9) > MaskingStep.MASK]
    (total,) = Run().until(gone=gone).server.totals()
    assert list(total) == [sum(counted), sum(i * i for i in counted)]


@pytest.mark.parametrize("step", MaskingStep)
def test_below_the_threshold_there_is_no_result(step):
    """Case 8."""
    run = Run()
    gone = {"0": MaskingStep.MASK if step is MaskingStep.CONFIRM else step, "1": step, "2": step}
    with pytest.raises(Abort, match=r"needs 3 clients, and has 2|too few"):
        run.until(gone=gone).server.totals()
    assert step is MaskingStep.UNMASK or not any(
        heard is MaskingStep.UNMASK for heard, _ in run.heard
    )


def test_it_takes_four_rounds_unless_one_who_shared_sends_no_input():
    assert MaskingStep.CONFIRM not in {
        step for step, _ in Run().until(gone={"0": MaskingStep.SHARE}).heard
    }
    assert MaskingStep.CONFIRM in {
        step for step, _ in Run().until(gone={"0": MaskingStep.MASK}).heard
    }


def test_a_sparse_graph_with_dropouts_at_every_step():
    gone = {str(i): MaskingStep(i % 5) for i in range(10)}
    run = Run(80, 54).until(gone=gone)
    counted = [i for i in range(80) if gone.get(str(i), 9) > MaskingStep.MASK]
    assert list(run.server.totals()[0]) == [sum(counted), sum(i * i for i in counted)]
    assert len(run.heard[MaskingStep.SHARE, "40"].by_name) < 70


@pytest.mark.parametrize("size", [65, 100, 500, 5000])
def test_a_sparse_graph_keeps_its_risks_by_scipys_count(size):
    graph = graph_of(size, -(-2 * size // 3), False)
    k, tail = graph.degree, scipy.stats.hypergeom.sf
    tenth, fifth = -(-size // 10), -(-size // 5)
    parted = tail(k // 2 - 1, size - 1, size - graph.threshold + tenth, k // 2)
    assert size * (parted + tail(graph.quorum - 1, size - 1, tenth, k)) < 2**-40
    assert size * tail(k - graph.quorum, size - 1, fifth, k) < 2**-20
    assert (k < min(size - 1, 100), 2 * graph.quorum > k + 1) == (True, True)
    assert all(0 in graph.holders(other) for other in graph.holders(0))


@pytest.mark.parametrize("size", [4, 70])
def test_later_sums_of_all_members_take_one_step_and_never_repeat_a_mask(size):
    members, summands = Run(size, size).until().members, [Summand(500, 2**56 - 1, True)]
    seen = []
    for place in [(1, 3), (2, 0)]:
        total = MaskedSum(summands, size)
        for name, member in members.items():
            assert name != str(size - 1) or (total.totals()[0] > size * size).all()
            seen.append(member.mask_again(place, [np.full(500, int(name))], summands))
            total.hear(name, seen[-1])
        assert total.totals()[0].tolist() == [sum(range(size))] * 500
    assert (seen[0] == seen[size]).mean() < 0.02
    for place in [(2, 0), (1, 4)]:
        with pytest.raises(Abort, match="cannot mask"):
            members["0"].mask_again(place, [np.zeros(500, int)], summands)


@pytest.mark.parametrize(("threshold", "step"), [(3, MaskingStep.UNMASK), (5, MaskingStep.SHARE)])
def test_only_the_keys_of_a_finished_sum_of_everyone_are_used_again(threshold, step):
    with pytest.raises(Abort, match="cannot mask"):
        Run(5, threshold).until(step).members["0"].mask_again((1, 1), [], [])


def test_a_threshold_is_always_a_majority():
    assert [graph_of(size, 0, False).threshold for size in (2, 3, 4, 5)] == [2, 2, 3, 3]
    with pytest.raises(Abort, match="needs 2 clients, and has 1"):
        graph_of(1, 0, False)


@pytest.mark.parametrize("modulus", [2, 11, 2**8, 2**21, 2**32, 2**35, 2**61 + 7, 2**62])
def test_any_modulus_and_the_bits_that_travel(modulus):
    rng, size = np.random.default_rng(modulus), 20_001
    summands = [Summand(size, modulus - 1, True), Summand(0, 1, False), Summand(3, 2**40, False)]
    inputs = [[rng.integers(modulus, size=size), np.ones(0), np.full(3, 2**40)] for _ in range(4)]
    run = Run(4, 3, summands, inputs).until(gone={"3": MaskingStep.MASK})
    totals = run.server.totals()
    assert list(totals[0]) == list(sum(each[0].astype(object) for each in inputs[:3]) % modulus)
    assert list(totals[2]) == [3 * 2**40] * 3
    assert 0 <= len(run.heard[MaskingStep.MASK, "0"]) - size * (modulus - 1).bit_length() / 8 < 26


@pytest.mark.parametrize("modulus", [256, 200])
def test_what_the_coordinator_receives_is_uniform_noise(modulus):
    zeros = [[np.zeros(100_000, int)]] * 3
    run = Run(3, 2, [Summand(100_000, modulus - 1, True)], zeros).until()
    masked = Ring(100_000, modulus).unpacked(run.heard[MaskingStep.MASK, "0"])
    own_mask = run.members["0"]._own  # which the coordinator learns
    Ring(100_000, modulus).mask(bare := masked.copy(), [(own_mask, False)], 0)
    for seen in (masked, bare % modulus):
        assert scipy.stats.chisquare(np.bincount(seen.astype(int), minlength=modulus)).pvalue > 1e-9
    assert not run.server.totals()[0].any()


def test_no_story_gets_both_shares_of_a_member_or_a_second_answer():
    run, everyone, without = Run().until(MaskingStep.MASK), "01234", "0123"
    run.ask("0", everyone, {})
    with pytest.raises(Abort, match="answered before"):
        run.ask("0", without)
    with pytest.raises(Abort, match="not those that were confirmed"):
        run.ask("1", without, {})
    with pytest.raises(Abort, match="out of turn"):  # an abort is final
        run.ask("1", everyone, {})
    seals = {name: run.ask(name, without) for name in "23"}
    with pytest.raises(Abort, match="too few"):
        run.ask("2", without, seals)
    with pytest.raises(Abort, match="not those that were confirmed"):
        run.ask("3", everyone, {})


def test_members_who_are_told_of_different_dropouts_reveal_nothing():
    """Without the confirmation, these stories would uncover the input of a member alone."""
    run, stories = Run().until(MaskingStep.MASK), {"1": "1034", "2": "2034", "3": "034", "4": "034"}
    seals = {name: run.ask(name, story) for name, story in stories.items()}
    for name, story in stories.items():
        with pytest.raises(Abort):
            run.ask(name, story, {n: s for n, s in seals.items() if name in s.by_name})


@pytest.mark.parametrize("story", ["123", "0112", "012x", "01", "0124"])
def test_a_list_of_survivors_that_cannot_be_true(story):
    with pytest.raises(Abort, match=r"repeat a name, add one or lack this site|too few"):
        Run().until(MaskingStep.MASK, gone={"4": MaskingStep.SHARE}).ask("0", story)


def test_a_member_checks_the_members_for_itself():
    def lie(change, **options):
        run = Run(**options).until(MaskingStep.ADVERTISE)
        run.server.advance()
        told = run.server.question("0")
        victim = next(i for i, advert in enumerate(told.adverts) if advert.name == "1")
        run.members["0"].answer(change(told, victim))

    def swapped(make):
        return lambda m, i: replace(
            m, adverts=[*m.adverts[:i], make(m.adverts[i]), *m.adverts[i + 1 :]]
        )

    def only(names):
        def change(m, _):
            adverts = [advert for advert in m.adverts if advert.name in names]
            return replace(m, names=[advert.name for advert in adverts], adverts=adverts)

        return change

    lie(lambda m, _: m)
    for change, words in [
        (swapped(lambda a: replace(a, mask_key=bytes(range(32)))), "keys of 1 are not signed"),
        (swapped(lambda a: Run(place="elsewhere").members["1"].advert), "keys of 1 are not signed"),
        (only("01"), "needs 3 clients, and has 2"),
        (only("123"), "lack this site's keys"),
        (lambda m, _: replace(m, names=m.names + m.names[:1]), "repeat a name"),
        (lambda m, _: replace(m, adverts=m.adverts[::-1]), "not those of this site's neighbours"),
    ]:
        with pytest.raises(Abort, match=words):
            lie(change)
    with pytest.raises(Abort, match="only on a complete graph"):
        lie(lambda m, _: replace(m, complete=False), full=True)


def test_shares_from_an_earlier_try_do_not_fit_a_member_who_was_kept_waiting():
    """Its neighbour's key for pairs may have been revealed in that try."""
    earlier, later = (Run(3, 2).until(MaskingStep.ADVERTISE) for _ in range(2))

    def told(*runs):
        return Members(
            list("012"), False, [run.members[str(i)].advert for i, run in enumerate(runs)]
        )

    old = earlier.members["1"].answer(told(earlier, earlier, earlier))
    earlier.members["0"].answer(spliced := told(earlier, earlier, later))
    new = later.members["2"].answer(spliced)
    with pytest.raises(Abort, match="of another secure sum"):
        earlier.members["0"].answer(Boxes({"1": old.by_name["0"], "2": new.by_name["0"]}))


def test_shares_that_were_changed_reflected_or_withheld():
    for change, words in [
        (lambda boxes, own: boxes | {"1": boxes["1"][::-1]}, "was changed"),
        (lambda boxes, own: boxes | {"1": own["1"]}, "was changed"),
        (lambda boxes, own: {"1": boxes["1"]}, "too few"),
    ]:
        run = Run().until(MaskingStep.SHARE)
        run.server.advance()
        boxes = change(run.server.question("0").by_name, run.heard[MaskingStep.SHARE, "0"].by_name)
        with pytest.raises(Abort, match=words):
            run.members["0"].answer(Boxes(boxes))


def test_a_bad_answer_never_gives_a_wrong_sum():
    run = Run(3, 3).until(MaskingStep.MASK)
    run.server.advance()
    with pytest.raises(Abort, match="not what was asked for"):
        run.server.hear("0", Boxes({}))
    for name, member in run.members.items():
        shares = member.answer(run.server.question(name)).by_name
        run.server.hear(name, Boxes(shares | {"1": bytes(32)} if name == "2" else shares))
    with pytest.raises(Abort, match="shares of a secret of 1 do not fit"):
        run.server.totals()


def test_any_threshold_of_shares_gives_the_secret_and_fewer_do_not():
    shares = dict(enumerate(protocol.split(secret := protocol.new_secret(), 6, 4)))
    for count in (3, 4, 5):
        for holders in itertools.combinations(shares, count):
            assert (protocol.join({i: shares[i] for i in holders}) == secret) == (count >= 4)


def test_the_stream_is_aes_256_in_counter_mode():
    expected = "dc95c078a2408989ad48a21492842087530f8afbc74536b9a963b4f1c4cb738b"
    assert Stream(bytes(32)).words(32, np.uint8).tobytes().hex() == expected
