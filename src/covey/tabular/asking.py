"""Taking a question's steps: at the coordinator, which asks, and at a site, which answers.

One exchange carries all the requests of a step. Its download has the results of the step before,
and its upload has the site's integers: masked, or else packed beside whatever is sent as it is.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey import wire
from covey.errors import CoveyError
from covey.privacy.accounting import Charge
from covey.privacy.noise import Entropy
from covey.privacy.rings import Ring, Summand, Vector
from covey.tabular.cells import Cells
from covey.tabular.methods.method import Answer, Metrics, State
from covey.tabular.pool import Party, Pool
from covey.tabular.question import Question
from covey.tabular.selection import Selected
from covey.tabular.sums import Request, Steps, T

# Carries out one exchange: from a download, the secure sums and their threshold, to the sums'
# totals and each site's unmasked upload.
Carrier = Callable[[bytes, list[Summand], int], tuple[Sequence[Vector], Mapping[str, bytes]]]
_TAGS = ("tuple",)


class Unprepared(CoveyError):
    """A site was asked to go on with a question that it has not begun, as after a restart."""


class Asking:
    """The coordinator's side of one attempt at a question."""

    def __init__(
        self, question: Question, party: Party, job: str, title: str, carry: Carrier
    ) -> None:
        rows = Selected.of(Cells.blank(question.selection.schema), question.selection)
        self.pool, self._carry = Pool(rows, question.rules, party, job, title), carry
        self.told: list[Any] | None = None
        self._question = question

    def prepare(self) -> Answer:
        self.answer = self._run(self._question.prepare(self.pool), {"told": None})
        return self.answer

    def round(
        self, number: int, state: State, take: Callable[[Steps[Any]], Any] | None = None
    ) -> tuple[State, Metrics]:
        """Run a round, and conclude after the last. `take` takes its steps without the sites."""
        answer, steps = self.answer, self.answer.round(number, state)
        if take:
            state, metrics = take(steps)
        else:
            first = {"told": self.told, "round": number, "state": answer.for_sites(number, state)}
            state, metrics = self._run(steps, first)
        if number == answer.rounds or state.get("done"):
            first = {"told": None, "round": number, "state": answer.for_sites(None, state)}
            state, more = self._run(answer.conclude(state), first | {"is_over": True})
            metrics = metrics | {name: x for name, x in more.items() if name not in metrics}
        self.told = None  # since sites need not finish a round
        return state, metrics

    def _run(self, steps: Steps[T], message: dict[str, Any]) -> T:
        told = None
        while True:
            try:
                requests = steps.send(told)  # type: ignore[arg-type]
            except StopIteration as end:
                self.told = told
                return end.value  # type: ignore[no-any-return]
            told = self._exchange(bytes(wire.dumps(message)), requests)
            message = {"told": told}

    def _exchange(self, download: bytes, requests: list[Request]) -> list[Any]:
        summands = _summands(requests)
        is_masked = bool(summands and self.pool.rules.threshold)
        totals, sent = self._carry(
            download, summands * is_masked, is_masked and len(self.pool.sites)
        )
        uploads = {
            site: _checked(upload, site, requests, summands * (not is_masked))
            for site, upload in sent.items()
        }
        if not is_masked:
            rings = [Ring.of(summand, 1) for summand in summands]
            totals = [
                np.sum([r.unpacked(packed[i]) for _, packed in uploads.values()], 0)
                for i, r in enumerate(rings)
            ]
        left = dict(zip(_widths(requests), totals, strict=True))
        told = []
        for i, request in enumerate(requests):
            total, size, spare = request.integers, len(request.integers), 64 - request.bits
            if size:
                total, left[request.bits] = np.split(left[request.bits], [size])
            signed = total.astype(np.int64) << spare >> spare
            told.append(
                request.then(signed, {site: each[i] for site, (each, _) in uploads.items()})
            )
        return told


@dataclass(frozen=True)
class Upload:
    """A site's part in one exchange. Its `vectors` go into secure sums. `charges` are its cost."""

    clear: bytes
    summands: list[Summand]
    vectors: list[Vector]
    charges: list[Charge]


class Answering:
    """A site's side of a question. It lasts only in memory, and is begun anew after any break."""

    def __init__(
        self, question: Question, cells: Cells, party: Party, job: str, title: str
    ) -> None:
        self._question, self._rest = question, (question.rules, party, job, title)
        self._rows = Selected.of(cells, question.selection)
        self._steps: Steps[Any] | None = None
        self._answer: Answer | None = None

    def reply(self, download: bytes, entropy: Entropy) -> Upload:
        """Take one step. `entropy` is for a round that this download begins."""
        requests = self._next(wire.loads(download, tags=_TAGS), entropy)
        summands, charges, self.pool.charges = _summands(requests), self.pool.charges, []
        vectors = [
            np.concatenate([r.integers for r in requests if r.bits == bits]).view(np.uint64)
            & np.uint64(2**bits - 1)
            for bits in _widths(requests)
        ]
        each = [request.each for request in requests]
        if self._question.rules.threshold:
            return Upload(bytes(wire.dumps([each, []])), summands, vectors, charges)
        packed = [Ring.of(s, 1).packed(vector) for s, vector in zip(summands, vectors, strict=True)]
        return Upload(bytes(wire.dumps([each, packed])), [], [], charges)

    def prepared(self, told: list[Any] | None) -> Answer:
        """Its answer, once it is `told` the results of the last exchange before any round."""
        if self._steps and not self._answer:
            self._go_on(self._steps, told)
        assert self._answer
        return self._answer

    def _go_on(self, steps: Steps[Any], told: Any) -> list[Request] | None:
        """The next requests, or None at the end of the steps. The first to end give the answer."""
        self._steps = None
        try:
            requests, self._steps = steps.send(told), steps
        except StopIteration as end:
            self._answer = self._answer or end.value
            return None
        return requests

    def _next(self, message: dict[str, Any], entropy: Entropy) -> list[Request]:
        told, number, steps, self._steps = message["told"], message.get("round"), self._steps, None
        if told is None and number is None:
            self.pool, self._answer = Pool(self._rows, *self._rest), None
            steps = self._question.prepare(self.pool)
        if steps and (told is not None or number is None):
            requests = self._go_on(steps, told)
            if requests is not None:
                return requests
        if not self._answer or number is None or not 0 < number <= self._answer.rounds:
            raise Unprepared("the site has started again since the question began")
        if message.get("is_over"):
            self._steps = self._answer.conclude(message["state"])
        else:
            self.pool.begin_round(entropy)
            self._steps = self._answer.round(number, message["state"])
        return next(self._steps)


def _widths(requests: list[Request]) -> list[int]:
    return sorted({request.bits for request in requests if len(request.integers)})


def _summands(requests: list[Request]) -> list[Summand]:
    sizes = {b: sum(len(r.integers) for r in requests if r.bits == b) for b in _widths(requests)}
    return [Summand(size, 2**bits - 1, True) for bits, size in sizes.items()]


def _checked(upload: bytes, site: str, requests: list[Request], summands: list[Summand]) -> Any:
    match found := wire.loads(upload, tags=_TAGS):
        case [list(each), list(packed)] if len(each) == len(requests):
            sizes = [getattr(part, "nbytes", None) for part in packed]
            if sizes == [Ring.of(summand, 1).nbytes for summand in summands]:
                return found
    raise CoveyError(f"{site} sent another upload than was asked for. It may need the same covey.")
