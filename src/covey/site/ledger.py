"""What each data set has spent of its privacy budget, in all jobs and across restarts."""

import math
import threading
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from covey.federation.outcomes import Cause, Failure
from covey.privacy.accounting import Charge, epsilon_of
from covey.site.history import History
from covey.site.orders import Release
from covey.site.settings import PrivacyBudget

_ONE_AT_A_TIME = threading.Lock()


def epsilon_after(releases: Iterable[Release], budget: PrivacyBudget) -> float:
    """Only the site's own sampling earns credit. A row can turn a site's update right round."""
    charges = []
    for release in releases:
        if release.of_row and budget.unit == "site":
            return math.inf
        reach = 2 if budget.unit == "row" and not release.of_row else 1
        charges.append(Charge(release.multiplier / reach, release.rate, release.count))
    return epsilon_of(charges, budget.delta)


def repeated(releases: Iterable[Release], rounds: int) -> list[Release]:
    return [replace(release, count=release.count * rounds) for release in releases]


def check(history: History, data_set: str, budget: PrivacyBudget, new: Sequence[Release]) -> None:
    """Raises `Failure` unless these releases fit."""
    if (total := epsilon_after([*history.spent(data_set), *new], budget)) > budget.epsilon:
        detail = f"it would take `{data_set}` to epsilon {total:.4g}, of {budget.epsilon:g}"
        raise Failure(Cause.BUDGET, detail)


def charge(history: History, data_set: str, budget: PrivacyBudget, new: Sequence[Release]) -> None:
    """Put a task's releases on the disk, if they fit."""
    with _ONE_AT_A_TIME:
        check(history, data_set, budget, new)
        for release in new:
            history.spend(data_set, release)


def balance(history: History, data_set: str, budget: PrivacyBudget) -> str:
    spent = epsilon_after(history.spent(data_set), budget)
    limit = f"{budget.epsilon:g} for a {budget.unit}, at delta {budget.delta:g}"
    return f"`{data_set}` has spent epsilon {spent:.4g} of {limit}."
