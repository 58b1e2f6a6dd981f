"""Matplotlib figures in a style for a journal, which leaves the user's own settings alone."""

import io
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Drawing = Callable[["Figure"], None]

WIDTH = 6.7  # inches, as of a journal's page
_STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # so that a user's $ stays text
    "text.usetex": False,
    "pdf.fonttype": 42,  # which embeds fonts as publishers ask
}


def shown_figure(draw: Drawing) -> "Figure":
    """A figure of pyplot's, which `plt.show` and a notebook display."""
    from matplotlib import pyplot

    # A first figure starts a notebook's back end, whose settings the context would undo.
    figure = pyplot.figure(layout="constrained")
    with pyplot.rc_context(_STYLE):
        draw(figure)
    return figure


def saved_figure(draw: Drawing, format: str) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        draw(figure := Figure(layout="constrained"))
        figure.savefig(file := io.BytesIO(), format=format, dpi=300)
    return file.getvalue()
