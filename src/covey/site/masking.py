"""A site's part in one secure sum, from the engine's result to the files that are uploaded."""

import functools
from pathlib import Path

from covey import wire
from covey.federation import records
from covey.federation.identity import PEM, Identity, is_signed_by_site
from covey.federation.messages import Task
from covey.privacy.masker import Masker
from covey.privacy.protocol import QUESTIONS, Agreement, Boxes, MaskingStep, place_of
from covey.privacy.rings import Summand
from covey.site.orders import Traffic
from covey.site.settings import SiteSettings
from covey.wire.messages import TAGS, Payload, PayloadKind


class Masking:
    """A site's side of one secure sum, kept in memory between the protocol's steps.

    It reads the engine's file `unmasked`, and deletes it. `first` is the task that began the sum.
    """

    def __init__(
        self,
        first: Task,
        hash: str,
        traffic: Traffic,
        sites: list[str],
        unmasked: Path,
        identity: Identity,
        settings: SiteSettings,
    ) -> None:
        pinned, values = settings.roster, wire.load(unmasked, tags=TAGS).values
        unmasked.unlink()
        self.first, self._clear = first, values[: len(traffic.up)]
        roster: dict[str, bytes | None] = dict.fromkeys(sites)
        if pinned is not None:
            roster = {name: key for name, key in pinned.items() if name in roster}
        agreement = Agreement(
            place_of(hash, first.purpose, first.round, first.exchange),
            traffic.summands,
            traffic.threshold,
            functools.partial(is_signed_by_site, identity.authority, roster),
        )
        certificate = identity.member.certificate.public_bytes(PEM)
        has_shares = any(not release.of_row for release in traffic.releases)
        self._masker = Masker(
            identity.member.name,
            values[len(traffic.up) :],
            agreement,
            lambda data: (certificate, identity.sign(data)),
            complete=has_shares or settings.policy.secure_threshold > 0,
        )
        self.advert = self._masker.advert

    def answer(self, task: Task, download: Path) -> Boxes | Payload:
        answer = self._masker.answer(records.read(download, QUESTIONS[MaskingStep(task.step)]))
        if isinstance(answer, Boxes):
            return answer
        return Payload(PayloadKind.CONTRIBUTION, task.id, [*self._clear, answer])

    def again(self, task: Task, summands: list[Summand], unmasked: Path) -> Payload:
        """The upload of a question's later exchange, masked by the keys of this sum."""
        clear, *vectors = wire.load(unmasked, tags=TAGS).values
        unmasked.unlink()
        masked = self._masker.mask_again((task.round, task.exchange), vectors, summands)
        return Payload(PayloadKind.CONTRIBUTION, task.id, [clear, masked])
