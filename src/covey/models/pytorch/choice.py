"""Whether a module runs converted or in PyTorch itself, which is settled when it is traced."""

import contextlib
import logging
from typing import Any

import jax.numpy as jnp

from covey.backends.pytorch import Unconvertible
from covey.backends.pytorch.graphs import Converted
from covey.backends.pytorch.layers import Draws
from covey.backends.pytorch.objective import Objective
from covey.backends.pytorch.weights import ModuleTensors
from covey.data.labels import rows_in
from covey.errors import CoveyError, mistake
from covey.ir.trees import Array
from covey.language.constants import widened
from covey.models import trials
from covey.models.model import BatchResult
from covey.models.pytorch.inspection import Inspection
from covey.models.pytorch.native import Native
from covey.models.pytorch.proof import EagerCheck

log = logging.getLogger("covey")


class Choice:
    """A model's `run`. Each mode is converted only while its proof holds."""

    def __init__(self, objective: Objective, weights: ModuleTensors, native: bool | None) -> None:
        self._objective, self._weights, self._native = objective, weights, native
        self._in_pytorch = Native(objective, weights)
        self._seen: dict[Any, Inspection] = {}
        self._proofs: dict[Any, EagerCheck] = {}
        self._causes: dict[Any, str] = {}

    def __call__(
        self, params: Any, buffers: Any, x: Any, y: Any, key: Array, training: bool
    ) -> BatchResult:
        batch, identity = (x, y), (trials.row_types((x, y)), training)
        if identity not in self._seen:
            self._seen[identity] = Inspection(self._objective, self._weights, batch, training)
        seen, converted = self._seen[identity], self._proved(identity, batch, training)
        if converted:
            with widened() if converted.is_wide else contextlib.nullcontext():
                found, updated = converted(params, buffers, batch, Draws(key))
        else:
            cause = self._causes.get(identity, "")
            found, updated = self._in_pytorch(params, buffers, batch, key, seen, cause)
        loss, weight = found["loss"], found.get("weight")
        if weight is None:
            weight = jnp.asarray(rows_in(y)).astype("float32")
        accuracy = found.get("accuracy") if seen.changes_labels else None
        return BatchResult(loss, found["outputs"], updated, seen.is_sum, weight, accuracy)

    def _proved(self, identity: Any, batch: Any, training: bool) -> Converted | None:
        if self._native or identity in self._causes:
            return None
        if identity in self._proofs and not trials.has_job():  # it is traced again, to be run
            return self._proofs[identity].converted
        seen, (sizes, most) = self._seen[identity], trials.batch_sizes()
        if isinstance(rows := rows_in(batch), int):
            sizes, most = {rows}, max(rows, 2) if trials.has_job() else most
        try:
            if not seen.is_repeatable:
                raise Unconvertible("a draw from a generator other than PyTorch's own")
            proof = self._proofs.get(identity) or EagerCheck(
                self._objective, self._weights, batch, training, seen.is_random
            )
            proof.extend(batch, sizes, most)
        except Exception as error:
            known = error if isinstance(error, Unconvertible) else error.__cause__
            if isinstance(error, CoveyError) and known is None:
                raise
            what = known if isinstance(known, Unconvertible) else repr(known or error)
            cause = f"cannot convert {what}".partition("\n")[0]
            if self._native is False:
                raise mistake(cause, "Without native=False, it runs in PyTorch itself.") from error
            if cause not in self._causes.values():
                log.info("%s, so the module runs in PyTorch itself", cause)
            self._causes[identity] = cause
            return None
        self._proofs[identity] = proof
        return proof.converted
