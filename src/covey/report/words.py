"""Numbers and names as a page shows them."""

import math
from typing import Any

from covey.privacy.accounting import rounded_up

_NAMES = {"auc": "AUC", "r2": "R²", "rmse": "RMSE"}


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def number(value: Any) -> str:
    if not is_number(value):
        return "\u2013"
    if abs(value) < 1e12 and (type(value) is int or abs(value) >= 1000):
        return f"{value:,.0f}"
    return f"{value:.3f}" if 0.1 <= abs(value) <= 1 else f"{value:.4g}"


def epsilon(value: float | None) -> str:
    """A history has None for one that is infinite."""
    return "∞" if value is None else f"{rounded_up(value):g}"


def size(count: float) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 4)
    return f"{count / 1000**power:.3g} {['bytes', 'kB', 'MB', 'GB', 'TB'][power]}".replace(
        "1e+03", "1,000"
    )


def duration(seconds: float) -> str:
    unit, length = ("h", 3600) if seconds > 7200 else ("min", 60) if seconds > 120 else ("s", 1)
    return f"{seconds / length:.3g} {unit}"


def titled(name: str) -> str:
    """A metric's name in words."""
    text = " ".join(_NAMES.get(word, word) for word in name.split("_"))
    return text[:1].upper() + text[1:]
