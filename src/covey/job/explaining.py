"""A plan with its privacy in words, and the form in which a notebook shows those and a job."""

import html
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from covey.compiler.flows import unmasked
from covey.compiler.plan import Plan
from covey.job.evaluation import Evaluator


class Explanation(str):
    """Indented lines of text, which a notebook shows as they are laid out."""

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        def block(line: str) -> str:
            depth, text = len(line) - len(line.lstrip()), html.escape(line.strip())
            text = f"<b>{text}</b>" if line.startswith("Exchange ") else text or "<br>"
            return f'<div style="margin-left: {depth}ch">{text}</div>'

        return "".join(map(block, self.splitlines()))


def masks_in_words(plan: Plan, evaluations: Sequence[Evaluator]) -> Iterator[str]:
    """For a round with secure sums, whether anything leaves a client beside them."""
    if any(exchange.masked for exchange in plan.exchanges):
        tests = [each.plan for each in evaluations if each.clients]
        seen = unmasked(plan, others=tests)
        seen += (way for test in tests for way in unmasked(test, True, [plan]))
        if seen:
            yield f"Not all that leaves a client is masked: {'; '.join(dict.fromkeys(seen))}."
        else:
            yield "At real sites, all that comes of the rows reaches the server in secure sums."


def in_html(headline: str, facts: Mapping[str, object], plan: Explanation) -> str:
    rows = "".join(
        f'<tr><th scope="row">{html.escape(name)}</th>'
        f'<td style="text-align: left">{html.escape(f"{value!s:.300}")}</td></tr>'
        for name, value in facts.items()
    )
    return (
        f"<p>{html.escape(headline)}</p><table>{rows}</table><details>"
        f"<summary>What runs where in a round</summary>{plan._repr_html_()}</details>"
    )
