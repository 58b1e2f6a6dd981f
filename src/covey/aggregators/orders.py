"""Which orders of steps make no sense, or would not give the privacy that they seem to."""

import itertools
from collections.abc import Iterator, Sequence

from covey.aggregators.bounds import Clip, Zero
from covey.aggregators.codecs import Codec
from covey.aggregators.combiners import Combiner
from covey.aggregators.masking import Secure
from covey.aggregators.noising import Gaussian
from covey.aggregators.rounding import Quantize
from covey.aggregators.sparse import Sparsify
from covey.aggregators.steps import Step, step_name

AnyStep = Step | Codec | Combiner | Gaussian | Secure
Objection = tuple[str, str]  # what is wrong, and the way out


def objections(parts: Sequence[AnyStep]) -> Iterator[Objection]:
    yield from _to_pairs(parts)
    yield from _to_noise(parts)
    if parts and isinstance(secure := parts[-1], Secure):
        yield from _to_masking(parts[:-1], secure)


def _to_pairs(parts: Sequence[AnyStep]) -> Iterator[Objection]:
    for (i, first), (j, second) in itertools.combinations(enumerate(parts), 2):
        a, b = step_name(first), step_name(second)
        if isinstance(first, Combiner) and isinstance(second, Secure | Gaussian):
            yield f"{a} must see each update, and {b} ends in a mean of its own", f"Leave {a} out."
        elif isinstance(first, Gaussian) and isinstance(second, Secure):
            continue
        elif isinstance(first, Combiner | Secure | Gaussian):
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


def _to_noise(parts: Sequence[AnyStep]) -> Iterator[Objection]:
    for i, part in enumerate(parts):
        if not isinstance(part, Gaussian):
            continue
        if not (i and isinstance(parts[i - 1], Clip)):
            advice = "Put clip or adaptive_clip just before it, and any codecs before that."
            yield "gaussian's noise hides only an update that was just clipped", advice
        for step in parts[: i - 1]:
            if isinstance(step, Step) and step.state is not None:
                what = f"{step_name(step)} would remember the clients' updates without noise"
                yield what, "Use a fixed bound there, or leave it out."
        if part.budget.bands > 1 and i < len(parts) - 1:
            yield "clients cannot correlate their shares of noise", "Leave out `bands`, or secure."


def _to_masking(before: Sequence[AnyStep], secure: Secure) -> Iterator[Objection]:
    has_noise = any(isinstance(part, Gaussian) for part in before)
    if secure.bound is None and not has_noise:
        yield "secure needs a `bound`", "Give the largest absolute value that an update may have."
    for part in before:
        if not isinstance(part, Quantize):
            if isinstance(part, Codec) and not isinstance(part, Sparsify):
                what = f"secure cannot add up the messages of {step_name(part)}"
                yield what, "Use sparsify and quantize."
        elif has_noise:
            yield "shares of noise already have as few bits as they can", "Leave quantize out."
        elif part.rotate:
            what = "before secure, quantize spans its `bound`, which a rotation would not keep to"
            yield what, "Use sparsify, and quantize without `rotate`."
