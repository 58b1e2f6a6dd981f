"""One analysis as a report shows it, on a page or in Word."""

import base64
import functools
from dataclasses import dataclass, field

from covey.plotting import Drawing, saved_figure
from covey.report.statistics import Table


@dataclass
class Section:
    """`data` are tables that only go to CSV files. With a `refusal` it has no result.

    `opening` says in plain sentences what was asked and found, and `headline` names the method.
    """

    title: str
    headline: str = ""
    tables: list[Table] = field(default_factory=list)
    data: list[Table] = field(default_factory=list)
    drawings: dict[str, Drawing] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    refusal: str = ""
    opening: str = ""

    @property
    def caption(self) -> str:
        """The headline, unless the opening has said it."""
        return "" if self.headline in self.opening else self.headline

    @functools.cached_property
    def images(self) -> dict[str, bytes]:
        return {name: saved_figure(each, "png") for name, each in self.drawings.items()}

    @property
    def image_links(self) -> dict[str, str]:
        """Each image as a link that holds it, so that a page is one file."""
        encoded = {name: base64.b64encode(each).decode() for name, each in self.images.items()}
        return {name: f"data:image/png;base64,{text}" for name, text in encoded.items()}
