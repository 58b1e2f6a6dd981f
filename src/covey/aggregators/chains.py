"""Chains: steps joined into one aggregator, and the rules for the order of the steps."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from covey import language as cv
from covey.aggregators import combiners, memory
from covey.aggregators.bounds import Bound, Clip, Zero
from covey.aggregators.codecs import Codec, averaged, damped, momentum_of, uploaded
from covey.aggregators.combiners import Combiner, Mean, median
from covey.aggregators.faulty import Faults
from covey.aggregators.masking import Secure
from covey.aggregators.noising import Gaussian
from covey.aggregators.rounding import MAX_RATIO, Compress, Quantize
from covey.aggregators.sparse import Sparsify, sparsify
from covey.aggregators.steps import Layout, Step, step_in_words, step_name, through
from covey.errors import mistake, number_in
from covey.ir import intrinsics as op
from covey.language import Value, totals
from covey.language.aggregation import checked_mean
from covey.language.values import vars_of
from covey.types import SERVER

AnyStep = Step | Codec | Combiner | Gaussian | Secure
Objection = tuple[str, str]  # what is wrong, and the way out


def objections(parts: Sequence[AnyStep]) -> Iterator[Objection]:
    """Yield each reason why these steps cannot form a chain."""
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
    if secure.bound is None and secure.max_weight is not None and not has_noise:
        yield "secure's `max_weight` needs a `bound`", "Give both, or neither."
    for part in before:
        if not isinstance(part, Quantize):
            if isinstance(part, Codec) and not isinstance(part, Sparsify):
                what = f"secure cannot add up the messages of {step_name(part)}"
                yield what, "Use sparsify and quantize."
        elif has_noise:
            yield "shares of noise already have as few bits as they can", "Leave quantize out."
        elif secure.bound is None:
            yield "before secure, quantize needs its `bound`", "Give one, or leave quantize out."
        elif part.rotate:
            what = "before secure, quantize spans its `bound`, which a rotation would not keep to"
            yield what, "Use sparsify, and quantize without `rotate`."


def chain(*steps: "Steps") -> "Aggregator":
    """Join steps into one aggregator, in the order in which an update meets them.

    An algorithm's `aggregator=` takes a chain or a single step. An update is all of a client's
    shared parameters as one vector of at most 2^31 - 1 entries, in `float32`, or in `float64` if
    any parameter is.

    | Place in the chain | Where it runs | Example |
    | --- | --- | --- |
    | Steps before a codec | At the client, which could skip them | `clip(1.0)` |
    | Codecs, side by side | Encoded at the client, decoded at the server | `quantize(4)` |
    | Steps after the codecs, or all if there is none | At the server, on each upload | `zero(9)` |
    | One combiner, by default the weighted mean | At the server | `median()` |

    A chain may instead end in `gaussian`, `secure` or both. Before `secure`, every step runs at the
    client, as it does when real sites mask by default. Any other order is refused, with the reason.
    A client whose update is not finite, as
    sent or as decoded, is left out.

    What steps remember is saved under `"aggregator"` in the algorithm's state or client state,
    which must be dicts. Their metrics join the history, where a name that is used twice gets `_2`
    the second time. `bytes_up` and `bytes_down` count the arrays that travel, including packed
    codes, scales and keys, and are the same in simulation and at real sites.

    Args:
        *steps: Steps, codecs, a combiner, or other chains.

    Examples:
        The first update is clipped to (0.6, 0.8) before the mean is taken.

        >>> aggregator = cv.aggregators.chain(cv.aggregators.clip(1.0), cv.aggregators.mean())
        >>> aggregate = cv.federated("{float32[2]}@CLIENTS")(lambda updates: aggregator(updates))
        >>> print(aggregate([[3.0, 4.0], [0.0, 0.0]]).round(3))
        [0.3 0.4]
    """
    parts: list[AnyStep] = []
    for step in steps:
        if isinstance(step, Faults):
            raise mistake("faults are no step of an aggregator", "Give them as cv.Job(faults=).")
        if not isinstance(step, Steps):
            name = getattr(step, "__name__", None) if callable(step) else None
            raise mistake(
                f"an aggregator is made of steps, not of {step!r:.60}",
                f"If `{name}` makes one, call it."
                if name
                else "Make each with a function of cv.aggregators, and give it to chain by itself.",
                "Your own is an instance of a subclass of Step, Codec or Combiner.",
            )
        parts += step.parts if isinstance(step, Aggregator) else [step]
    if parts and isinstance(parts[-1], Secure):  # masked sums need the same positions from all
        parts = [sparsify(0.3, at_least=4096) if isinstance(p, Compress) else p for p in parts]
    if reason := next(objections(parts), None):
        raise mistake(f"this chain makes no sense: {reason[0]}", reason[1])
    return Aggregator(tuple(parts))


def compress(ratio: float = 60) -> "Aggregator":
    """Compress uploads `ratio` times, by sending a few signs of a randomly rotated update.

    Each block of the update is rotated at random and cut into groups. The place and the sign of
    each group's largest entry travel, with one scale for the block. The error is unbiased as far as
    the rotation is uniform, and independent between clients, so it averages out. The server damps
    the result, as described under `Codec`.

    | `ratio`, up to | 30 | 40 | 60 | 90 | 150 | 250 | 450 |
    | --- | --- | --- | --- | --- | --- | --- | --- |
    | Entries in a group | 1 | 4 | 8 | 16 | 32 | 64 | 128 |
    | One client's squared error, over its update's | 0.6 | 0.9 | 1.5 | 2.7 | 4.8 | 8.5 | 15 |

    Groups are made smaller where an upload would have under 1,024 bytes of codes. So a ratio of 60
    needs about 16,000 weights, and one of 150 about 44,000.

    Signs cannot be added under masks, so before `secure` this is `sparsify(0.3, at_least=4096)`,
    whatever the `ratio`.

    Args:
        ratio: How many times smaller than `float32` an upload should be, from 1 to 450. A higher
            one suits a large model and a mean over ten or more clients. A bound or a robust
            combiner that follows sees each client's whole error.

    Returns:
        A chain, to use alone or within another chain. It cannot be a `download`.

    References:
        Vargaftik et al., 2022, "EDEN: Communication-Efficient and Robust Distributed Mean
        Estimation for Federated Learning".

    Examples:
        >>> aggregator = cv.aggregators.compress()
        >>> def one_round(state, rows):
        ...     return aggregator(cv.sequence_sum(rows)), {}
        >>> update = np.ones((1, 16384), "float32")
        >>> algorithm, clients = cv.Algorithm(one_round, update[0]), cv.data.from_clients([update])
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> update.nbytes // run.history[0]["bytes_up"]
        59
    """
    if number_in("ratio", ratio, 1) > MAX_RATIO:
        raise mistake(f"`ratio` may be at most {MAX_RATIO}, not {ratio}")
    return chain(Compress(float(ratio)))


class Aggregator:
    """A chain of steps, which a round of your own calls as it would `cv.mean`.

    Make one with `chain`. The class itself is for annotations and `isinstance`. Steps that remember
    something between rounds work only in a job whose states are dicts.

    Examples:
        >>> aggregator = cv.aggregators.chain(cv.aggregators.clip(1.0))
        >>> @cv.federated("{float32}@CLIENTS")
        ... def both(values):
        ...     return aggregator(values), aggregator.mean(values)  # clipped, and as they are
        >>> [float(x) for x in both([0.5, 3.0])]
        [0.75, 1.75]
    """

    def __init__(self, parts: tuple[AnyStep, ...], momentum: Callable[[], float] = float) -> None:
        self._momentum = momentum
        self.parts, self.is_plain = parts, parts in ((), (Mean(),))
        self.codecs = [part for part in parts if isinstance(part, Codec)]
        self.combiner = next((part for part in parts if isinstance(part, Combiner)), Mean())
        self.secure = next((part for part in parts if isinstance(part, Secure)), None)
        self.noise = next((part for part in parts if isinstance(part, Gaussian)), None)
        # The intrinsic that adds the noise also clips, so the clip before it is left out here.
        self._leading = parts[: parts.index(self.noise) - 1] if self.noise else parts

    def __repr__(self) -> str:
        return f"chain({', '.join(map(step_name, self.parts))})"

    def __call__(self, values: Any, weight: Value | None = None) -> Value:
        """Pass each client's values through the steps, and combine them at the server.

        Args:
            values: Any nesting of float arrays at the clients.
            weight: Each client's weight. By default, clients count equally.

        Returns:
            The aggregate at the server, with the structure of `values`.
        """
        values, weight = checked_mean(values, weight)
        memory.mention(map(step_in_words, self.parts))
        return damped(self._aggregated(values, weight), self.codecs, self._momentum)

    def _aggregated(self, values: Value, weight: Value | None) -> Value:
        if self.is_plain or not (layout := Layout(values)).size:
            return cv.mean(memory.discounted(memory.tampered(values)), weight)
        if self.secure and self.secure.bound is None and len(self.parts) == 1:
            return self.secure.unbounded(op.MEAN, memory.tampered(values), weight)
        if self.secure:
            return layout.parted(self._masked(layout.joined(values), weight))
        travels = self.parts.index(self.codecs[0]) if self.codecs else 0
        if not isinstance(self.combiner, Mean):
            memory.expose(f"{step_name(self.combiner)} must see each one")
        if self.codecs:
            update = layout.joined(self._screened(values))
            update = self._through(self._leading[:travels], update, combiners.or_one(weight))
            codec, *rest = self.parts[travels:]
            if isinstance(codec, Sparsify) and rest in ([], [Mean()]) and not memory.is_buffered():
                sent = _finite(memory.tampered(update))
                return layout.parted(averaged(codec, sent, layout.sizes, combiners.checked(weight)))
            memory.expose(f"it must decode each message of {step_name(self.codecs[-1])}")
            update = uploaded(self.codecs, memory.tampered(update), layout.sizes)
        else:
            update = layout.joined(memory.upload(memory.tampered(values)))
        weight = combiners.claimed(None if self.noise else weight)
        update = self._through(self._leading[travels:], self._screened(update), weight)
        if self.noise:
            return layout.parted(self._noised(update))
        return _combined(self.combiner, memory.discounted(update), weight, layout)

    def beside(self, values: Any, weight: Value | None = None) -> Value:
        """Combine values that are not updates, such as buffers, without applying any step.

        They travel whole, and take the chain's mean if it ends in one, or else the median.

        Args:
            values: Any nesting of float arrays at the clients.
            weight: Each client's weight. By default, clients count equally.
        """
        values, weight = checked_mean(values, weight)
        if self.secure and self.secure.max_weight and weight is not None:  # as for the updates
            weight = cv.map(jnp.minimum, combiners.checked(weight), self.secure.max_weight)
        if self.combiner == Mean() or not (layout := Layout(values)).size:
            return self.mean(values, weight)
        combiner = self.combiner if isinstance(self.combiner, Mean) else median()
        arrived = _finite(layout.joined(memory.upload(values)))
        return _combined(combiner, arrived, combiners.claimed(weight), layout)

    def mean(self, values: Any, weight: Value | None = None) -> Value:
        """Average metrics or other numbers, through secure sums if the chain ends in `secure`.

        No step is applied. A chain with `gaussian` refuses, since its noise covers only updates.

        Args:
            values: Any nesting of float arrays at the clients.
            weight: Each client's weight. By default, clients count equally.
        """
        values, weight = checked_mean(values, weight)
        if vars_of(values) and (secure := self._hides()):
            if secure.bound is None:
                return secure.unbounded(op.MEAN, values, weight)
            return secure.exact_mean(values, weight)
        return cv.mean(values, weight)

    def sum(self, values: Any) -> Value:
        """Sum counts or other numbers, through secure sums if the chain ends in `secure`.

        No step is applied. A chain with `gaussian` refuses, since its noise covers only updates.

        Args:
            values: Any nesting of arrays at the clients.
        """
        if not (secure := self._hides()):
            return cv.sum(values)
        return secure.total(values) if secure.bound else secure.unbounded(op.SUM, cv.zip(values))

    def _hides(self) -> Secure | None:
        if self.noise:
            raise mistake(
                "gaussian covers only updates, and this algorithm needs more of each client",
                "Use one that sends nothing else, such as fedavg, fedadam or fedprox.",
            )
        return self.secure

    def _masked(self, update: Value, weight: Value | None) -> Value:
        assert self.secure
        size, bits, sparse, gain = Layout(update).size, None, None, 1.0
        update = self._screened(update)
        for part in self._leading:
            if isinstance(part, Sparsify):  # rescale now, so that later steps see the usual norms
                sparse, shared, gain = part, cv.key(SERVER), size / part.count(size)
                message = cv.map(part.encode, update, cv.broadcast(shared), None)
                update = message["values"] * gain
            bits = part.bits if isinstance(part, Quantize) else bits
            part = (
                part.averaging_by(self.mean) if isinstance(part, Bound) and not self.noise else part
            )
            update = self._through([part], update, combiners.or_one(weight))
        update = memory.tampered(update)
        if self.noise:
            mean = self._noised(update)
        else:
            mean = self.secure.mean(_finite(update), weight, bits, gain)
        return cv.map(sparse.decode, {"values": mean / gain}, size, shared) if sparse else mean

    def _noised(self, update: Value) -> Value:
        clip = self.parts[len(self._leading)]
        assert self.noise
        assert isinstance(clip, Clip)
        return self.noise.mean(update, clip, self.secure)

    def _through(self, parts: Sequence[AnyStep], update: Value, weight: Value) -> Value:
        steps = (part for part in parts if isinstance(part, Step))
        return through(steps, update, weight, Layout(update), reports=not self.noise)

    def _screened(self, values: Value) -> Value:
        """Leave out clients whose values are not finite, unless the chain adds noise.

        There, leaving a client out would reveal something of its rows, so the clip zeroes its
        update.
        """
        return values if self.noise else _finite(values)


Steps = AnyStep | Aggregator


def aggregator_of(steps: Steps | None, optimizer: Any = None, params: Any = None) -> Aggregator:
    """Build the aggregator for `aggregator=steps`. Damping reads the server's `optimizer`."""
    parts = () if steps is None else chain(steps).parts
    return Aggregator(parts, functools.partial(momentum_of, optimizer, params))


def _combined(combiner: Combiner, update: Value, weight: Value, layout: Layout) -> Value:
    return layout.parted(layout.checked(combiner.combine(update, weight), combiner, SERVER))


def _finite(update: Value) -> Value:
    finite = cv.map(lambda tree: totals.all_finite(jax.tree.leaves(tree)), update)
    cv.require(finite, "it gave the aggregator a value that is not finite (NaN or infinity)")
    return update
