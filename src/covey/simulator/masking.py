"""The real masking protocol among simulated clients, none of whom drops out."""

from collections.abc import Sequence

from covey.compiler.plan import Exchange
from covey.ir.outcome import Unmet
from covey.privacy.graph import Abort
from covey.privacy.masker import Masker
from covey.privacy.protocol import Agreement, MaskingStep
from covey.privacy.rings import Vector
from covey.privacy.unmasker import Unmasker


def masked_sums(exchange: Exchange, inputs: Sequence[Sequence[Vector]]) -> list[Vector]:
    """Simulated clients have no identities, so nothing is signed."""
    agreement = Agreement("simulation", exchange.summands, exchange.threshold, lambda *_: True)
    server, clients = Unmasker(agreement), {}
    for name, vectors in zip(map(str, range(len(inputs))), inputs, strict=True):
        clients[name] = Masker(name, vectors, agreement, lambda _: (b"", b""), complete=False)
        server.hear(name, clients[name].advert)
    try:
        while server.step is not MaskingStep.UNMASK:
            server.advance()
            for name in server.asked:
                server.hear(name, clients[name].answer(server.question(name)))
    except Abort as abort:
        raise Unmet.at(exchange.secure_sums[0], str(abort)) from None
    return server.totals()
