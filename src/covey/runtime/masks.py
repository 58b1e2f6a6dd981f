"""Whether real sites mask a job's sums, and the plan that they then run."""

from dataclasses import dataclass
from functools import cached_property

from covey.compiler import compile_program
from covey.compiler.flows import unmasked
from covey.compiler.masking import can_mask, masked, with_threshold
from covey.compiler.plan import Plan
from covey.errors import CoveyError, first_of
from covey.ir import intrinsics as op
from covey.job.job import Job
from covey.privacy.protocol import MAX_MEMBERS

LEAST = 3  # sites. Each of two could work out the other's update from their sum.


def round_sizes(job: Job) -> list[int]:
    """How many sites make a round. A cohort that is a function has a size for each round."""
    if job.buffer:
        return [job.buffer.size]
    cohort = job.sampler.for_rounds(job.rounds)[0]
    if isinstance(cohort, int):
        return [cohort]
    return [
        len(names) for names in (cohort if isinstance(cohort, tuple) else [cohort]) if names
    ] or [1]


@dataclass(frozen=True)
class Masks:
    """The secure sums of a job that real sites run with this `quorum`."""

    job: Job
    quorum: int

    @cached_property
    def obstacle(self) -> str:
        """Why the job's plain sums stay unmasked, or "" if they are masked."""
        job, sizes = self.job, round_sizes(self.job)
        if not job.masking:
            return "the job has masking=False"
        if job.buffer:
            return "with `buffer`, a round's sites do not start together"
        if job.guarantee and job.guarantee.central:
            return "gaussian adds its noise at the coordinator. Follow it with secure() to mask"
        if job.exposure:
            return job.exposure
        if min(sizes) < LEAST:
            return f"masks need {LEAST} sites in a round, and it has {min(sizes)}"
        if self.quorum < LEAST:
            return f"masks need a quorum of {LEAST}, and it has {self.quorum}"
        if max(sizes) > MAX_MEMBERS:
            return f"masks take at most {MAX_MEMBERS:,} sites in a round"
        return ""

    @cached_property
    def are_added(self) -> bool:
        has_sums = any(map(can_mask, self.job.program.equations))
        return has_sums and not self.obstacle

    @cached_property
    def needs_everyone(self) -> bool:
        """Whether sums over different sites would give one site's share away by subtraction."""
        job = self.job
        if not job.has_related_sums or job.guarantee:
            return False
        has_masks = self.are_added or any(exchange.masked for exchange in job.plan.exchanges)
        return has_masks and job.rounds * len(job.plan.exchanges) > 1

    @cached_property
    def threshold(self) -> int:
        """The fewest sites with which every secure sum has a result, or 0 if there is none."""
        job = self.job
        if not self.needs_everyone:
            own = (exchange.threshold for exchange in job.plan.exchanges)
            return max([self.quorum * self.are_added, *own])
        if job.rounds == 1 or job.sampler.settings["cohort"] != "a function":
            size, is_named = job.sampler.size, isinstance(job.sampler.settings["cohort"], list)
            if is_named or size == len(job.clients) or (job.rounds == 1 and job.sampler.rate == 1):
                return size
        raise CoveyError(
            "this job's masked sums must all be over the same sites, since two that differ by one "
            "site give that site's share away. Leave `cohort` out, or give it as a list of names."
        )

    @cached_property
    def plan(self) -> Plan:
        program = self.job.program
        if self.are_added:
            program = masked(program, self.quorum)
        if self.needs_everyone:
            program = with_threshold(program, self.threshold)
        return self.job.plan if program is self.job.program else compile_program(program)

    @property
    def has_plain_sums(self) -> bool:
        kinds = {equation.intrinsic for equation in self.job.program.equations}
        return bool(kinds & {op.SUM, op.MEAN}) and not self.are_added

    def in_words(self) -> list[str]:
        """What the submitter should know of who sees the sites' updates."""
        seen, lines = list(dict.fromkeys(unmasked(self.plan))), []
        if self.threshold:
            lines.append(f"Updates are masked, in sums of at least {self.threshold} sites.")
            if self.needs_everyone:
                lines.append(
                    "All its sums must be over the same sites, so it needs every one. To leave a "
                    "site out, name the others with at_sites(..., sites=[...])."
                )
            if seen:
                lines.append(f"Not all that leaves a site is masked: {first_of(seen, 3)}.")
        elif seen:
            why = self.obstacle or "only cv.sum and cv.mean of real numbers can be masked"
            lines.append(f"The coordinator sees each site's update, because {why}.")
        if purposes := " and ".join(self.job.scored_at_clients):
            lines.append(f"The coordinator sees each site's {purposes} scores.")
        return lines
