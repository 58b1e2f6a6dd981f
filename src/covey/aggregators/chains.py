"""Steps in a row, as one aggregator."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from covey import language as cv
from covey.aggregators import memory
from covey.aggregators.bounds import Zero
from covey.aggregators.codecs import Codec, uploaded
from covey.aggregators.combiners import Combiner, Mean, median
from covey.aggregators.faulty import Faults
from covey.aggregators.rounding import quantize
from covey.aggregators.sparse import sparsify
from covey.aggregators.steps import Step, name_of, through
from covey.aggregators.vectors import Layout
from covey.errors import mistake
from covey.language import Value, totals
from covey.language.aggregation import checked_mean
from covey.types import CLIENTS, SERVER

Part = Step | Codec | Combiner


def chain(*steps: "Steps") -> "Aggregator":
    """Steps in the order in which an update meets them. The weighted mean is the default end.

    The update travels at the codecs. Steps before those run at the client. All others run at the
    server, on each upload, where a client cannot skip them.
    """
    parts: list[Part] = []
    for step in steps:
        if isinstance(step, Faults):
            raise mistake("faults are no step of an aggregator", "Give them as cv.Job(faults=).")
        if not isinstance(step, Steps):
            name = getattr(step, "__name__", None) if callable(step) else None
            raise mistake(
                f"an aggregator is made of steps, not of {step!r:.60}",
                f"If `{name}` makes one, call it."
                if name
                else "Give each as an argument of chain.",
                "Your own is an instance of a subclass of Step, Codec or Combiner.",
            )
        parts += step.parts if isinstance(step, Aggregator) else [step]
    if reason := next(_objections(parts), None):
        raise mistake(f"this chain makes no sense: {reason[0]}", reason[1])
    return Aggregator(tuple(parts))


def compress() -> "Aggregator":
    """Uploads that are 50 times smaller, for a large model.

    A small one keeps more entries. Its rounds often go most of the way to the optimum, and
    rescaling would make them overshoot.
    """
    return chain(sparsify(0.3, at_least=4096), quantize(2, rotate=True))


class Aggregator:
    """What `chain` makes. In a program, call it as you would `cv.mean`."""

    def __init__(self, parts: tuple[Part, ...]) -> None:
        self.parts = parts
        self.codecs = [part for part in parts if isinstance(part, Codec)]
        travels = parts.index(self.codecs[0]) if self.codecs else 0
        self._at_client, self._at_server = (
            [part for part in side if isinstance(part, Step)]
            for side in (parts[:travels], parts[travels:])
        )
        self.combiner = parts[-1] if parts and isinstance(parts[-1], Combiner) else Mean()
        self.is_plain = parts in ((), (Mean(),))

    def __repr__(self) -> str:
        return f"chain({', '.join(map(name_of, self.parts))})"

    def __call__(self, values: Any, weight: Value | None = None) -> Value:
        values, weight = checked_mean(values, weight)
        if self.is_plain or not (layout := Layout(values)).size:
            return cv.mean(memory.tampered(values), weight)
        if self.codecs:
            update = layout.joined(_finite(values))
            update = through(self._at_client, update, _or_one(weight), layout)
            update = uploaded(self.codecs, memory.tampered(update), layout.sizes)
        else:
            update = layout.joined(cv.upload(memory.tampered(values)))
        weight = _claimed(weight)
        update = through(self._at_server, _finite(update), weight, layout)
        return _combined(self.combiner, update, weight, layout)

    def beside(self, values: Any, weight: Value | None = None) -> Value:
        """Combine what is no update, such as buffers. No step changes it, and it travels whole.

        It takes the chain's mean if that is how the chain ends, and otherwise the median.
        """
        values, weight = checked_mean(values, weight)
        if self.combiner == Mean() or not (layout := Layout(values)).size:
            return cv.mean(values, weight)
        combiner = self.combiner if isinstance(self.combiner, Mean) else median()
        arrived = _finite(layout.joined(cv.upload(values)))
        return _combined(combiner, arrived, _claimed(weight), layout)


Steps = Part | Aggregator


def aggregator_of(steps: Steps | None) -> Aggregator:
    """What `aggregator=steps` asks for."""
    return chain() if steps is None else chain(steps)


def _combined(combiner: Combiner, update: Value, weight: Value, layout: Layout) -> Value:
    return layout.parted(layout.checked(combiner.combine(update, weight), combiner, SERVER))


def _finite(update: Value) -> Value:
    finite = cv.map(lambda tree: totals.all_finite(jax.tree.leaves(tree)), update)
    cv.require(finite, "it gave the aggregator a value that is not finite (NaN or infinity)")
    return update


def _or_one(weight: Value | None) -> Value:
    return cv.value(1, CLIENTS) if weight is None else weight


def _claimed(weight: Value | None) -> Value:
    """The weight at the server. Where there is none, a client cannot claim more than 1."""
    claimed = cv.upload(_or_one(weight))
    cv.require(
        cv.map(jnp.isfinite, claimed) & (claimed >= 0), "its weight is negative or not finite"
    )
    return cv.map(jnp.minimum, claimed, 1) if weight is None else claimed


def _objections(parts: Sequence[Part]) -> Iterator[tuple[str, str]]:
    """What is wrong with this order, and the way out."""
    for (i, first), (j, second) in itertools.combinations(enumerate(parts), 2):
        a, b = name_of(first), name_of(second)
        if isinstance(first, Combiner):
            yield f"{a} makes one update of all, so {b} has none to work on", f"End with {a}."
        elif isinstance(first, Zero) and isinstance(second, Combiner) and second.robust:
            yield f"{b} would take the zeros that {a} makes for honest updates", f"Use {b} alone."
        elif not isinstance(first, Codec):
            continue
        elif isinstance(second, Codec):
            if any(isinstance(between, Step) for between in parts[i:j]):
                yield f"an update travels once, and a step parts {a} from {b}", "Put them together."
            if first.sparse and second.sparse:
                yield f"{a} and {b} both drop entries", "Use one of them, and keep less."
            if first.final:
                yield f"{a} leaves no values for {b} to encode", f"Leave {b} out."
            if second.error_feedback:
                yield f"{b} would carry forward the error of {a}'s noise", f"Put {b} first."
        elif first.error_feedback and isinstance(second, Combiner) and second.robust:
            yield (
                f"{a} takes all that it sends as counted, but {b} discards most of that",
                "Use sparsify or quantize with it, or end with the mean.",
            )
