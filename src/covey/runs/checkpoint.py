"""All that a run must remember after a round, in values that need neither JAX nor the job."""

import math
from dataclasses import dataclass
from typing import Any

from covey import wire
from covey.privacy.accounting import (
    rounded_up,
    unknown_to_a_client,
)

# How the guarantee ends in a run folder whose epsilons count each client's own share as noise.
_OF_ALL_SHARES = "even against the coordinator, if the other clients add their shares of the noise."
RoundRecord = dict[str, Any]
ByClient = dict[str, dict[str, float | None]]


@dataclass(frozen=True)
class Checkpoint:
    """Everything needed to resume a run after a round.

    `record` is the round's line of the history, and `state` is the server's, optimizer included.
    `client_states` marks the end of the simulated clients' states in their log. Real sites keep
    their own states, and `receipts` names the task that made each site's latest. `ledger` has the
    noise multiplier, sampling rate and count of the noisy releases so far. `by_client` has each
    client's latest scores. `pending` has a simulation's clock, and the clients still at work on
    earlier rounds.

    The sampler needs no state, since each cohort is derived from the round's number.
    """

    format: int
    record: RoundRecord
    is_best: bool
    state: Any
    weights: Any
    client_state_type: str
    client_states: tuple[int, int]
    receipts: dict[str, str]
    ledger: list[tuple[float, float, int]]
    by_client: ByClient
    pending: Any


wire.register(wire.Decomposer(Checkpoint, "covey.checkpoint"))


def restated(
    words: str, delta: float, checkpoint: Checkpoint, history: list[RoundRecord]
) -> tuple[str, list[RoundRecord]]:
    """Corrects an older folder's guarantee and epsilons, so that they hold against any client.

    Such a folder counted a client's own share of the noise. It does not record the threshold, so
    this assumes the worst, which is 2.
    """
    if _OF_ALL_SHARES not in words or not checkpoint.ledger:
        return words, history
    from dp_accounting import get_epsilon_gaussian

    noise = checkpoint.ledger[0][0] * unknown_to_a_client(2)

    def spent(record: RoundRecord) -> float | None:
        return record["epsilon"] and float(
            get_epsilon_gaussian(noise / record["round"] ** 0.5, delta)
        )

    history = [record | {"epsilon": spent(record)} for record in history]
    return (
        f"The rounds so far protect all of one client's rows at epsilon "
        f"{rounded_up(history[-1]['epsilon'] or math.inf):g} and delta {delta:g}, even against the "
        "coordinator or any one client, if the others add their shares. That allows for the lowest "
        "threshold, since the run does not record its own."
    ), history
