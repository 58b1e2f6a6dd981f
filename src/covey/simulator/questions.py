"""Answering questions from files at hand, with each site's own code running in this process."""

import functools
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from threadpoolctl import ThreadpoolController

from covey.errors import CoveyError
from covey.ir import randomness
from covey.ir.outcome import Outcome
from covey.privacy.noise import Entropy
from covey.privacy.rings import Summand, Vector, masked_bytes
from covey.report import write_report
from covey.runs.client_states import StateStore
from covey.runs.folder import RunFolder
from covey.runs.progress import UNSEEN, Progress
from covey.runs.run import Run
from covey.runs.settings import RunSettings
from covey.runtime.loop import Loop
from covey.simulator.engine import masked_sums
from covey.tabular.asking import Answering, Asking, Upload
from covey.tabular.audit import Overlap, refusal_of
from covey.tabular.cells import Cells
from covey.tabular.composing import Composer
from covey.tabular.methods.method import State
from covey.tabular.methods.train import Train
from covey.tabular.pool import MIN_CELL, Party, Previewed, Rules
from covey.tabular.question import Question
from covey.tabular.releases import Memory
from covey.tabular.rounds import QuestionRounds, exchange_of
from covey.tabular.sums import Request, alone

_ROWS_FOR_THREADS = 20_000  # at a site, below which Python's own work outweighs NumPy's


class SimulatedSites:
    """The sites of one question, as the round loop sees them.

    `parties` may have the coordinator under "". `masking` runs the real protocol.
    """

    def __init__(
        self,
        question: Question,
        sites: Mapping[str, Cells],
        parties: Mapping[str, Party],
        job: tuple[str, str],
        masking: bool = False,
    ) -> None:
        self._sites = {
            n: Answering(question, cells, parties[n], *job) for n, cells in sites.items()
        }
        is_large, cores = max(map(len, sites.values())) >= _ROWS_FOR_THREADS, os.cpu_count() or 1
        self._threads = min(cores, len(sites)) if is_large else 1
        # The sites' threads share out the cores, since BLAS is slow when its threads must wait.
        self._blas = ThreadpoolController().select(user_api="blas")
        self._each = cores // self._threads if is_large else 1
        self._outcome, self._entropies = Outcome(masked=masking), [Entropy()] * len(sites)
        self.asking = Asking(question, parties.get("", Party()), *job, self._exchange)
        self.states, self.receipts, self.pending = StateStore(), dict[str, str](), None
        self.seed, self._is_joined = 0, False
        self.secret: bytes | None = None

    def run_round(self, round: int, state: State, cohort: Sequence[int]) -> Outcome:
        root = randomness.root_seed(self.seed)
        entropy = Entropy(self.secret, round) if self.secret else Entropy.simulated(root, round)
        seeds = randomness.client_seeds(randomness.derive(root, round), cohort)
        self._entropies = list(map(entropy.of_client, seeds))
        answer = self.asking.answer
        if answer.can_join and not (self._outcome.masked or self._is_joined):
            answer.join([site.prepared(self.asking.told) for site in self._sites.values()])
            self._is_joined = True
        take = functools.partial(alone, watch=self._count_bytes) if self._is_joined else None
        self._outcome.outputs = list(self.asking.round(round, state, take))
        outcome, self._outcome = self._outcome, Outcome(masked=self._outcome.masked)
        return outcome

    def _count_bytes(self, request: Request, told: Any) -> None:
        """Count what joined sites would have sent and received."""
        received = sum(x.nbytes for x in told) if isinstance(told, list) else told.nbytes
        self._outcome.bytes_up += len(request.integers) * request.bits // 8 * len(self._sites)
        self._outcome.bytes_down += received * len(self._sites)

    def _exchange(
        self, download: bytes, summands: list[Summand], threshold: int
    ) -> tuple[Sequence[Vector], dict[str, bytes]]:
        def reply(site: Answering, entropy: Entropy) -> Upload:
            return site.reply(download, entropy)

        totals: list[Any] = [0] * len(summands)
        vectors, sent = [], {}
        with self._blas.limit(limits=self._each), ThreadPoolExecutor(self._threads) as pool:
            each = pool.map if self._threads > 1 else map  # which holds one upload at a time
            uploads = each(reply, self._sites.values(), self._entropies)
            for name, upload in zip(self._sites, uploads, strict=True):
                totals = [a + b for a, b in zip(totals, upload.vectors, strict=True)]
                vectors += [upload.vectors] * self._outcome.masked
                sent[name] = upload.clear
        self._outcome.bytes_down += len(download) * len(sent)
        self._outcome.bytes_up += sum(map(len, sent.values()))
        self._outcome.bytes_up += masked_bytes(summands, threshold) * len(sent)
        if summands and self._outcome.masked:
            return masked_sums(exchange_of(summands, threshold), vectors), sent
        return totals, sent


class AtHand:
    """Answers a table's questions one after another, and remembers them as real sites would."""

    def __init__(self) -> None:
        self._asked, self._version = 0, object()
        self._memories: dict[str, Memory] = defaultdict(Memory)

    def answer(
        self,
        table: Composer,
        question: Question,
        out: Path | None = None,
        progress: Progress = UNSEEN,
    ) -> Run:
        folder = RunFolder(out) if out else None
        return self.prepared(table, question, folder).run(folder, progress)

    def prepared(
        self,
        table: Composer,
        question: Question,
        folder: RunFolder | None = None,
        masking: bool = False,
    ) -> "Prepared":
        sites = table.cells_for(question)
        if self._version != table.sources.version:
            self._version, self._memories = table.sources.version, defaultdict(Memory)
        self._asked += 1
        job = f"number {self._asked}", question.method.name
        question = table.placed(_as_stored(question, folder), table.rules(len(sites), False))
        if masking and not question.rules.threshold:
            raise CoveyError("`masking` needs secure sums. Set secure = true under [privacy].")
        parties = {n: Party(n, memory=self._memories[n]) for n in sites}
        population = SimulatedSites(question, sites, parties, job, masking)
        try:
            answer = population.asking.prepare()
        except Overlap as overlap:
            raise refusal_of(str(overlap)) from None
        notes = list(table.notes)
        for note in (found := population.asking.pool.notes):
            table.tell(note)
        if question.rules.min_cell <= 1 and not question.rules.noise:
            self._preview(table, question, sites, job)
        return Prepared(
            QuestionRounds(question, answer, list(sites), found), population, sites, table, notes
        )

    def _preview(
        self, table: Composer, question: Question, sites: Mapping[str, Cells], job: tuple[str, str]
    ) -> None:
        """Take the question's first steps under the default rules, and note what those do."""
        threshold = table.rules(len(sites), is_real=True).threshold
        parties = {n: Party(n, memory=self._memories[n]) for n in sites} | {
            "": Party(is_preview=True)
        }
        asking = SimulatedSites(
            replace(question, rules=Rules(threshold, MIN_CELL)), sites, parties, job
        ).asking
        try:
            asking.prepare()
        except Previewed:
            notes = asking.pool.notes
        except CoveyError as error:
            notes = [
                f"the question would {'wait. ' if isinstance(error, Overlap) else 'fail: '}{error}"
            ]
        for note in notes:
            table.note(f"at sites with the default rules, {note}")


class Prepared:
    """A question whose checks have passed on files at hand, and whose rounds are yet to run."""

    def __init__(
        self,
        rounds: QuestionRounds,
        population: SimulatedSites,
        sites: Mapping[str, Cells],
        table: Composer,
        notes: list[str],
    ) -> None:
        self.rounds, self._population, self._sites = rounds, population, sites
        self._table, self._notes = table, notes

    def run(
        self,
        folder: RunFolder | None = None,
        progress: Progress = UNSEEN,
        tensorboard: bool = False,
    ) -> Run:
        """Noise comes from the job's seed if it has one, or else from the operating system."""
        job, population, method = self.rounds, self._population, self.rounds.question.method
        seed = method.settings.seed if isinstance(method, Train) else self._table.spec.train.seed
        is_seeded = seed is not None or (
            folder and folder.read() and folder.settings().has_seeded_noise
        )
        job.secret = os.urandom(32) if job.guarantee and not is_seeded else None
        population.seed, population.secret = seed or 0, job.secret
        loop = Loop(job, job.answer.first, population)
        settings = self._settings() if folder or isinstance(method, Train) else None
        with progress(job.rounds) as on_round:
            if folder and settings:
                loop.run_into(folder, settings, [on_round], write_report, tensorboard)
            else:
                loop.run([on_round])
        weights, state = job.laid_out(loop.state)
        more = {"_criterion": job.best, "_preparation": job.answer.preparation}
        return Run(loop.history, weights, state, {}, loop.by_client, {}, **more, _settings=settings)

    def _settings(self) -> RunSettings:
        question = self.rounds.question
        columns = question.selection.schema.columns
        rows = " ".join(cells.digest(columns) for cells in self._sites.values())
        return self.rounds.settings("simulation", self._table.title_of(question), rows, self._notes)


def _as_stored(question: Question, folder: RunFolder | None) -> Question:
    """A run keeps the split and the scores of the release that began it."""
    method = question.method
    if not (folder and folder.read() and isinstance(method, Train)):
        return question
    major, minor = map(int, folder.settings().first_release.split(".")[:2])
    if (major, minor) >= (0, 7):
        return question
    split = replace(method.split, by="position" if minor == 1 else "values")
    return replace(question, method=replace(method, split=split, scores="exact"))
