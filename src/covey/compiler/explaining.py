"""Describing a plan in plain words, for `cv.explain`."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from covey import types
from covey.compiler.plan import Exchange, Plan, Stage
from covey.ir import intrinsics as op
from covey.ir.program import Equation, Var
from covey.privacy.rings import masked_bytes
from covey.types.analysis import bytes_of, tensors

_TYPES_SHOWN = 6
_MECHANISMS = {
    op.NOISE: "adds noise of deviation {deviation:.4g}",
    op.NOISY_SHARE: "clips to {bound:g}, and adds {multiplier:.4g} times that as a share of noise",
    op.NOISY_STEPS: "takes {steps:,} steps on samples at the rate {rate:g}, clipping each row to "
    "{bound:g} and adding {multiplier:.4g} times that as noise",
}


def in_words(plan: Plan) -> str:
    """Each stage, where it runs, and what travels between the server and each client."""
    count = len(plan.exchanges)
    lines = [f"{plan.program.name}: {_some(count, 'exchange')} between the server and the clients"]
    lines += _stage("The server starts", plan.opening)
    for number, exchange in enumerate(plan.exchanges, 1):
        lines += ["", f"Exchange {number}", *(f"  {line}" for line in _exchange(exchange))]
    down = [var for exchange in plan.exchanges for var in exchange.down]
    lines += ["", f"In all, each client receives {_size(down)} and sends {_sent(plan.exchanges)}."]
    return "\n".join(lines)


def _exchange(exchange: Exchange) -> Iterator[str]:
    yield f"The server sends each client {_size(exchange.down)}."
    for equation in exchange.downloads:
        yield f"  {_label(equation)}: {_listed(equation.results)}"
    yield from _stage("Each client works", exchange.task)
    yield f"Each client sends the server {_sent([exchange])}."
    sent = set(exchange.up)
    if to_work_on := [var for var in exchange.arrival.inputs if var in sent]:
        yield f"  by cv.upload: {_listed(to_work_on)}"
    for equation in (*exchange.aggregations, *exchange.collections):
        if direct := [var for var in equation.reads if var in sent]:
            yield f"  for {_label(equation)}: {_listed(direct)}"
    if exchange.requests:
        yield f"  as keys for a select: {_listed(exchange.requests)}"
    if exchange.masked:
        yield f"  for secure sums of at least {exchange.threshold}: {_listed(exchange.masked)}"
        yield "  Real sites mask those. A simulation does not, unless it is given masking=True."
    if exchange.remembered:
        yield f"Each client keeps {_listed(exchange.remembered)}."
    yield from _stage("The server works on each upload", exchange.arrival)
    if exchange.collected:
        yield f"The server holds {_size(exchange.collected)} for every client, all at once."
    yield from _stage("The server works", exchange.server)


def _stage(heading: str, stage: Stage) -> Iterator[str]:
    if not stage.equations:
        return
    sizes = [body.size() for equation in stage.equations for body in equation.bodies]
    operations, stored = sum(count for count, _ in sizes), sum(count for _, count in sizes)
    given = sum(_numbers(var) for var in stage.inputs)
    yield (
        f"{heading}: {_some(operations, 'array operation')}, with {_some(given, 'parameter')} of "
        f"known size given and {stored:,} stored in the code."
    )
    conditions = {e.operands[0][0] for e in stage.equations if e.intrinsic is op.REQUIRE}
    shown = [e for e in stage.equations if not (e.results and conditions.issuperset(e.results))]
    for line, times in Counter(map(_step, shown)).items():
        yield f"  {line}" + (f", {times} times" if times > 1 else "")


def _step(equation: Equation) -> str:
    intrinsic, settings = equation.intrinsic, equation.settings
    if intrinsic is op.KEY:
        what = "draws a random key"
    elif intrinsic is op.REQUIRE:
        what = "is left out if" if equation.placement is types.CLIENTS else "may stop with:"
        what += f" {settings['reason']}"
    elif intrinsic is op.BATCHES and _is_one_batch(**settings):
        what = "takes all its rows at once"
    elif intrinsic is op.BATCHES:
        what = (
            f"takes {'shuffled ' * equation.is_random}batches of {settings['size'] or 'all'} rows"
        )
        length = (settings["steps"], "step") if settings["steps"] else (settings["epochs"], "epoch")
        what += f" for {_some(*length)}" + ", and drops a short one" * ("drop_last" in settings)
    elif intrinsic in _MECHANISMS:
        what = _MECHANISMS[intrinsic].format(**settings)
    else:
        (body,) = equation.bodies
        how = "" if intrinsic is op.MAP else " on each element of a sequence"
        what = f"runs {body.in_words(how)}"
    return what + _where(equation)


def _is_one_batch(size: int | None, epochs: int, steps: int | None, **_: object) -> bool:
    return (size, epochs, steps) == (None, 1, None)


def _label(equation: Equation) -> str:
    return f"cv.{equation.settings.get('label', equation.intrinsic)}{_where(equation)}"


def _where(equation: Equation) -> str:
    return f" ({equation.source})" if equation.source else ""


def _listed(vars: Iterable[Var]) -> str:
    members = [str(var.type.member) for var in vars]
    more = len(members) - _TYPES_SHOWN
    return (
        ", ".join(members[:_TYPES_SHOWN]) + (f" and {more} more" if more > 0 else "") or "nothing"
    )


def _sent(exchanges: Sequence[Exchange]) -> str:
    clear = [var for exchange in exchanges for var in exchange.up]
    if not (summands := [each for exchange in exchanges for each in exchange.summands]):
        return _size(clear)
    members = max(exchange.threshold for exchange in exchanges)
    masked = f"{masked_bytes(summands, members):,} masked bytes if there are {members} clients"
    return f"{_size(clear)} in the clear, and {masked}"


def _size(vars: Iterable[Var]) -> str:
    sizes = [(var, bytes_of(var.type.member)) for var in vars]
    if not sizes:
        return "nothing"
    known = _some(sum(size or 0 for _, size in sizes), "byte")
    unknown = [var for var, size in sizes if size is None]
    return f"{known} plus {_listed(unknown)}, whose size depends on the data" if unknown else known


def _numbers(var: Var) -> int:
    return (
        0
        if bytes_of(var.type.member) is None
        else math.prod(tensors(var.type)[0].fixed_shape or ())
    )


def _some(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
