"""A question about a table, and a study's proposal, as the plain data that sites receive."""

import datetime as dt
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, TypeVar, get_args

import msgspec

from covey.errors import CoveyError, first_of
from covey.privacy.accounting import Charge
from covey.tabular.expressions import written
from covey.tabular.methods.count import Count
from covey.tabular.methods.describe import Describe
from covey.tabular.methods.kaplan_meier import KaplanMeier
from covey.tabular.methods.levels import note_absent_values
from covey.tabular.methods.method import Answer
from covey.tabular.methods.regression.cox import Cox
from covey.tabular.methods.regression.glm import Glm
from covey.tabular.methods.regression.meta import MetaAnalysis
from covey.tabular.methods.regression.mixed import Mixed
from covey.tabular.methods.scoring import Score
from covey.tabular.methods.stats import Stats
from covey.tabular.methods.train import Train
from covey.tabular.pool import Pool, Rules
from covey.tabular.schema import Column, Frozen, Text
from covey.tabular.selection import Selection
from covey.tabular.sums import Steps

AnyMethod = (
    Count | Stats | Train | Score | Describe | Glm | Cox | KaplanMeier | Mixed | MetaAnalysis
)
METHODS = {str(kind.__struct_config__.tag): kind for kind in get_args(AnyMethod)}
MAX_BYTES = 2**25  # of a question or a proposal


class Question(Frozen, frozen=True):
    selection: Selection
    method: AnyMethod
    rules: Rules = Rules()

    @property
    def rounds(self) -> int:
        return self.method.most_rounds(self.rules.noise is not None)

    @property
    def charges(self) -> list[Charge]:
        """The cost of a round. There is none unless noise covers all that leaves."""
        noise = None if self.method.has_scores else self.rules.noise
        return self.method.charges(noise.multiplier) if noise else []

    @property
    def last_charges(self) -> list[Charge]:
        noise = self.rules.noise
        return self.method.last_charges(noise.multiplier) if noise and self.charges else []

    def __str__(self) -> str:
        selection, label = self.selection, getattr(self.method, "label", None)
        terms = (
            f"{name} = {written(selection.derived[name])}" if name in selection.derived else name
            for name in selection.columns
        )
        what = f"{self.method.name} for {label}" if label else self.method.name
        columns = f" on {listed}" if (listed := ", ".join(terms)) else ""
        return f"{what}{columns}, over {selection.rows_in_words}"

    def prepare(self, pool: Pool) -> Steps[Answer]:
        yield from pool.roll_call()
        yield from note_absent_values(pool)
        return (yield from self.method.prepare(pool))


class Proposal(Frozen, frozen=True):
    """The bounds of a study: any of `methods`, on `selection` or fewer of its rows and columns.

    With `by_site`, results may be of each site alone.
    """

    purpose: Annotated[str, msgspec.Meta(min_length=1, max_length=2000)]
    until: dt.date
    methods: Annotated[list[Text], msgspec.Meta(max_length=100)]
    selection: Selection
    rules: Rules
    by_site: bool = False

    def outside(self, question: Question) -> list[str]:
        """Each way in which a question goes beyond the study."""
        return list(self._outside(question))

    def _outside(self, question: Question) -> Iterator[str]:
        ours, theirs, method = self.selection, question.selection, question.method
        if dt.date.today() > self.until:
            yield f"the study ended on {self.until}"
        if method.name not in with_count(self.methods):
            yield f"`{method.name}` is not among the study's methods"
        allowed, read = ours.schema.columns, theirs.schema.columns
        if strangers := [f"`{name}`" for name in read if name not in allowed]:
            yield f"the study's columns do not include {first_of(strangers)}"
        changed = [f"`{n}`" for n in read if n in allowed and not _is_within(read[n], allowed[n])]
        if changed or theirs.schema.notation != ours.schema.notation or theirs.schema.clip:
            yield f"it reads {first_of(changed) or 'the file'} in another way than the study does"
        if theirs.where[: len(ours.where)] != ours.where:
            yield f"it does not keep to {ours.rows_in_words}"
        if question.rules != self.rules:
            yield "its masks, noise or `min_cell` are not the study's"
        if method.by_site and not self.by_site:
            yield "it asks for results of each site alone, and the study has no `by_site`"


def with_count(methods: Iterable[str]) -> list[str]:
    """The methods that a study allows. Any of them gives a count, so that is always among them."""
    return list(dict.fromkeys(["count", *methods]))


def _is_within(column: Column, allowed: Column) -> bool:
    """Whether a column is read as proposed, or else as categories or as only filled or not."""
    kinds = ("text",) if allowed.kind == "text" else ("text", "category")
    return column == allowed or (column.kind in kinds and column.missing == allowed.missing)


T = TypeVar("T", Question, Proposal)


def decoded(message: bytes, kind: type[T]) -> T:
    """Read and check what another party sent."""
    try:
        if len(message) > MAX_BYTES:
            raise CoveyError(f"it has over {MAX_BYTES:,} bytes")
        found: Any = msgspec.json.decode(message, type=kind)
        found.selection.check()
    except (msgspec.DecodeError, RecursionError, ValueError, CoveyError) as error:
        raise CoveyError(f"the {kind.__name__.lower()} is not valid: {error}") from None
    return found  # type: ignore[no-any-return]
