"""The first words of a study's report: what was asked of which rows, and who could see what."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from covey.report.pages import in_words
from covey.report.runs import listed
from covey.report.sections import Section
from covey.tabular.methods.method import Method
from covey.tabular.methods.train import Train


@dataclass
class Asked:
    """What a study has asked so far. `rows` has the size of each analysis that has a result.

    `methods` has what each analysis put to the sites, and `least` the `min_cell` in force.
    """

    place: Literal["simulation", "rehearsal", "sites"]
    sites: list[str] = field(default_factory=list)
    is_masked: bool = False
    least: int = 0
    has_own_scores: bool = False
    methods: dict[str, Method] = field(default_factory=dict)
    rows: list[int] = field(default_factory=list)

    def opening(self, sections: Sequence[Section]) -> dict[str, str]:
        """Paragraphs by their headings."""
        return {"What was asked?": self._done(sections), "Who could see what?": self._seen()}

    def _done(self, sections: Sequence[Section]) -> str:
        count, names = len(sections), listed(each.title for each in sections)
        parts = [f"This report has {count:,} analys{'i' if count == 1 else 'e'}s: {names}."]
        if self.rows:
            ends = dict.fromkeys(f"{rows:,}" for rows in (min(self.rows), max(self.rows)))
            rows = " to ".join(ends)
            varying = ", depending on the analysis," * (len(ends) > 1)
            kind = "simulated site" if self.place == "simulation" else "site"
            where = "" if self.place == "sites" else ", whose files were at hand"
            parts.append(
                f"The results rest on {rows} rows{varying} "
                f"from {len(self.sites):,} {kind}{'s' * (len(self.sites) != 1)}{where}: "
                f"{listed(self.sites, 30)}."
            )
        if refused := [each.title for each in sections if each.refusal]:
            parts.append(f"There is no result for {listed(refused)}, and the reason is below.")
        return " ".join(parts)

    def _seen(self) -> str:
        masking = "simulated without masks" if self.place == "simulation" else "masked"
        trained = [each for each in self.methods.values() if isinstance(each, Train)]
        return in_words(
            "opening.html",
            "visible",
            self.place,
            masking if self.is_masked else "none",
            len(self.sites),
            has_trees=any(each.model.kind == "trees" for each in trained),
            leaves_sites_out=any(each.settings.folds == "sites" for each in trained),
            has_own_scores=self.has_own_scores,
            by_site=[name for name, each in self.methods.items() if each.by_site],
            least=self.least,
        )
