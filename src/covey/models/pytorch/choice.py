"""Choosing how a module runs: in PyTorch itself, or converted where that is equal and pays."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import xxhash

from covey.backends.pytorch import Unconvertible
from covey.backends.pytorch.graphs import Converted
from covey.backends.pytorch.layers import Draws
from covey.backends.pytorch.modules import ModuleTensors, Objective
from covey.backends.pytorch.requests import UserModule
from covey.backends.pytorch.tensors import from_tensor, is_tensor
from covey.data.columns import rows_in
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.checker import batch_of
from covey.ir.trees import Array
from covey.language.constants import widened
from covey.models import trials
from covey.models.model import BatchResult, split_batch
from covey.models.pytorch.costs import cost_of
from covey.models.pytorch.inspection import Inspection
from covey.models.pytorch.native import Native
from covey.models.pytorch.proof import EagerCheck
from covey.types import Tensor, Type
from covey.types.analysis import tensors

_TRIAL_ROWS = 8
_SLOWER = "expects that converting it would take longer than it saves"
_OTHER_DRAWS = "a draw from a generator other than PyTorch's own"
_RAGGED = "cannot convert a module for rows that differ in shape"

log = logging.getLogger("covey")


class Choice:
    """A PyTorch model's `run`, and the way to hand a whole loop to PyTorch instead.

    Called from traced code, it uses the converted module if that passes `EagerCheck`, and otherwise
    `Native`. `originals` are the parameters of the user's own module, by name.
    """

    def __init__(
        self,
        objective: Objective,
        weights: ModuleTensors,
        native: bool | None,
        originals: Iterable[tuple[str, Any]],
    ) -> None:
        self._objective, self._weights, self._native = objective, weights, native
        self._originals = dict(originals)
        self._in_pytorch = Native(objective, weights, lambda: self._fingerprint)
        self._seen: dict[Any, Inspection] = {}
        self._proofs: dict[Any, EagerCheck] = {}
        self._causes: dict[Any, str] = {}
        self._told: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        """A copy for a rehearsal's site tries the module anew, since exports cannot be loaded."""
        return vars(self) | {"_seen": {}, "_proofs": {}, "_causes": {}}

    @property
    def positions(self) -> dict[int, int | None]:
        """By its id, the position among the trained ones of each of the user's own parameters."""
        for name, parameter in self._originals.items():
            if parameter.requires_grad != (name in self._weights.params):
                what = f"`{name}` was frozen or unfrozen after from_torch copied the module"
                raise mistake(what, "Set requires_grad first, and then call from_torch.")
        trained = {name: at for at, name in enumerate(self._weights.params)}
        return {id(parameter): trained.get(name) for name, parameter in self._originals.items()}

    def __call__(
        self, params: Any, buffers: Any, x: Any, y: Any, key: Array, training: bool
    ) -> BatchResult:
        if not all(isinstance(n, int) for part in trees.split((x, y))[1] for n in part.shape[1:]):
            raise mistake(
                "rows that differ in shape reach a PyTorch module only through `Training`",
                "Use its train method or a built-in algorithm, or pad the rows to one shape.",
            )
        seen = self.inspected((x, y), training)
        if not (converted := self._proved((x, y), training)):
            return self.unconverted(params, buffers, x, y, key, training)
        with widened() if converted.is_wide else contextlib.nullcontext():
            found, updated = converted(params, buffers, (x, y), Draws(key))
        return result_of(found, updated, rows_in(y), seen)

    def unconverted(
        self, params: Any, buffers: Any, x: Any, y: Any, key: Array, training: bool
    ) -> BatchResult:
        """A `run` that compiles nothing, and so suits trials."""
        seen = self.inspected((x, y), training)
        cause = self._causes.get((trials.row_types((x, y)), training), "")
        found, updated = self._in_pytorch(params, buffers, (x, y), key, seen, cause)
        return result_of(found, updated, rows_in(y), seen)

    def inspected(self, like: Any, training: bool) -> Inspection:
        if (identity := (trials.row_types(like), training)) not in self._seen:
            self._seen[identity] = Inspection(self._objective, self._weights, like, training)
        return self._seen[identity]

    def module_for(
        self,
        row: Type,
        training: bool,
        work: trials.Work | None,
        *,
        whole: bool,
        cause: str = "",
        skips_unused: bool = False,
    ) -> UserModule | None:
        """The module for PyTorch to run on batches of such rows, or None if it is converted.

        With no `work`, it is converted wherever that is proved equal. `cause` is any reason not to
        convert it. An optimizer that `skips_unused` parameters would step them in JAX.
        """
        like, batch = trials.example(row), tensors(batch_of(row))
        seen = self.inspected(like, training)
        cause = "" if self._native else cause or _RAGGED * _is_ragged(batch)
        if not (self._native or cause):
            work = None if self._native is False else work
            cost = (work or skips_unused) and cost_of(
                self._objective, self._weights, like, training
            )
            if work and cost and not cost.pays(work, training):
                cause = _SLOWER
            elif cost and skips_unused and cost.has_unused:
                cause = "cannot convert a parameter with no gradient, which the optimizer skips"
            elif self._proved(trials.of_any_size(like), training):
                return None
            else:
                cause = self._causes[trials.row_types(like), training]
        if cause:
            self._tell(cause)
        pair = split_batch(trees.unflatten(row, range(len(batch))))
        columns = dict(zip(trees.split(pair)[1], trees.split(like)[1], strict=True))
        example = [[2, *columns[at].shape[1:]] for at in range(len(batch))]
        trial = trials.batch(like, _TRIAL_ROWS), trials.batch_sizes()[1]
        export = functools.partial(_graph_of, seen.is_repeatable, batch, *trial)
        fingerprint = f"{self._fingerprint} {training} {whole}"
        parts = self._objective, self._weights, pair, training, whole, example
        return UserModule(*parts, fingerprint, cause, seen.growing, export)

    def _tell(self, cause: str, error: Exception | None = None) -> None:
        if self._native is False:
            raise mistake(cause, "Without native=False, it runs in PyTorch itself.") from error
        if cause not in self._told:
            self._told.add(cause)
            log.info("%s, so the module runs in PyTorch itself", cause)

    def _proved(self, batch: Any, training: bool) -> Converted | None:
        identity = trials.row_types(batch), training
        if self._native or identity in self._causes:
            return None
        if identity in self._proofs and not trials.has_job():  # it is traced again, to be run
            return self._proofs[identity].converted
        seen, (sizes, most) = self._seen[identity], trials.batch_sizes()
        if isinstance(rows := rows_in(batch), int):
            sizes, most = {rows}, max(rows, 2) if trials.has_job() else most
        try:
            if self._objective.autocast:
                raise Unconvertible("autocast, whose rounding is PyTorch's own")
            if seen.growing:
                raise Unconvertible(f"`{seen.growing}`, which grows with each batch")
            if not seen.is_repeatable:
                raise Unconvertible(_OTHER_DRAWS)
            proof = self._proofs.get(identity) or EagerCheck(
                self._objective, self._weights, batch, training, seen.is_random
            )
            proof.extend(batch, sizes, most)
        except Exception as error:
            known = error if isinstance(error, Unconvertible) else error.__cause__
            if isinstance(error, CoveyError) and known is None:
                raise
            what = known if isinstance(known, Unconvertible) else repr(known or error)
            self._tell(cause := f"cannot convert {what}".partition("\n")[0], error)
            self._causes[identity] = cause
            return None
        self._proofs[identity] = proof
        return proof.converted

    @functools.cached_property
    def _fingerprint(self) -> str:
        return self._digest(self._objective.module.state_dict(keep_vars=True).values())

    def fingerprints(self) -> tuple[str, str]:
        """The one in its bodies' identities, and one without the first weights, as seeds share."""
        tensors = self._objective.module.state_dict(keep_vars=True).values()
        return self._fingerprint, self._digest(x for x in tensors if not self._weights.name_of(x))

    def _digest(self, tensors: Iterable[Any]) -> str:
        objective = self._objective
        module, loss = objective.module, objective.loss
        parts = [module, objective.frozen, *tensors]
        if hasattr(loss, "buffers"):
            settings = [x for x in vars(loss).items() if isinstance(x[1], int | float | str)]
            parts += [loss, settings, *loss.buffers()]
        else:
            parts.append(getattr(loss, "__name__", ""))
        digest = xxhash.xxh3_128()
        for part in parts + [objective.autocast] * bool(objective.autocast):
            digest.update(from_tensor(part).tobytes() if is_tensor(part) else str(part).encode())
        return digest.hexdigest()


def result_of(found: Any, buffers: Any, rows: Any, seen: Inspection) -> BatchResult:
    """A model's result, from what its objective gave for a batch of so many `rows`."""
    weight = found.get("weight")
    weight = jnp.asarray(rows).astype("float32") if weight is None else weight
    accuracy = found.get("accuracy") if seen.changes_labels else None
    return BatchResult(found["loss"], found["outputs"], buffers, seen.is_sum, weight, accuracy)


def _is_ragged(batch: Sequence[Tensor]) -> bool:
    return any(None in (type.shape or ())[1:] for type in batch)


def _graph_of(is_repeatable: bool, *args: Any) -> Any:
    from covey.models.pytorch.exported import graph_of  # which only a job for real sites needs

    if not is_repeatable:  # a graph would keep one draw, which trials may not show
        raise Unconvertible(_OTHER_DRAWS)
    return graph_of(*args)
