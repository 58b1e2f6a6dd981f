"""Each site's own fit of one model, for a meta-analysis. These results leave unmasked."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from covey.errors import CoveyError
from covey.tabular.audit import Overlap
from covey.tabular.disclosure import is_small
from covey.tabular.findings import Range, SiteFits
from covey.tabular.methods.flow import FLOW
from covey.tabular.methods.method import Answer, Found, Method
from covey.tabular.methods.regression.cox import Cox
from covey.tabular.methods.regression.glm import Glm
from covey.tabular.methods.regression.model import Surveyed
from covey.tabular.pool import Pool
from covey.tabular.schema import Frozen
from covey.tabular.selection import Selection
from covey.tabular.sums import Steps, alone, collected


class _Own(Frozen, frozen=True):
    rows: int = 0
    estimates: dict[str, Range] = {}
    refusal: str = ""


class MetaAnalysis(Method, frozen=True, tag="meta_analysis"):
    about = "this site's own estimates and errors in regressions, and its count of rows, unmasked"
    model: Glm | Cox

    def __post_init__(self) -> None:
        if self.model.by_site:
            raise ValueError("each site has its own fit, so leave the site out of the formula")

    @property
    def by_site(self) -> bool:
        return True

    def in_words(self, selection: Selection) -> Iterator[str]:
        yield f"{next(self.model.in_words(selection))}, on this site's rows alone and unmasked"
        yield "the number of those rows, or why this site has no fit"
        yield FLOW

    def prepare(self, pool: Pool) -> Steps[Answer]:
        # Levels and knots come from the pooled rows, so that all sites estimate the same things.
        surveyed = yield from self.model.surveyed(pool)
        own = (
            self._own(pool, surveyed)
            if len(surveyed.cases.rows)
            else _Own(refusal="it has no rows")
        )
        # The pooled counts, less those of the sites with a fit, would give the others' rows.
        kept_in = np.array([len(surveyed.cases.rows) * bool(own.refusal)])
        if (yield from pool.judged(kept_in, lambda rows: is_small(rows, pool.least)))[0]:
            raise CoveyError(
                f"the meta-analysis is refused, since the sites with no fit have {pool.few} in "
                "all, which other results would give away. Leave those sites out of the study."
            )

        def found(sent: dict[str, bytes]) -> Any:
            fits = {site: msgspec.json.decode(each, type=_Own) for site, each in sent.items()}
            return msgspec.to_builtins(
                SiteFits(
                    surveyed.flow,
                    surveyed.formula,
                    surveyed.response.event,
                    {site: fit.rows for site, fit in fits.items() if not fit.refusal},
                    {site: fit.estimates for site, fit in fits.items() if not fit.refusal},
                    {site: fit.refusal for site, fit in fits.items() if fit.refusal},
                )
            )

        return Found({"statistics": (yield from collected(msgspec.json.encode(own), found))})

    def _own(self, pool: Pool, pooled: Surveyed) -> _Own:
        """Fit this site's rows, to which the rules then apply alone."""
        model = replace(self.model, formula=pooled.formula)
        try:
            fit = alone(model.fitted(alone(model.surveyed(pool.alone(), is_part=True))))
        except Overlap:
            raise
        except CoveyError as error:
            return _Own(refusal=str(error).partition(". ")[0])
        names, pairs = fit.formula.coefficients(), zip(fit.params, fit.errors, strict=True)
        return _Own(fit.flow.analysed, {n.name: pair for n, pair in zip(names, pairs, strict=True)})
