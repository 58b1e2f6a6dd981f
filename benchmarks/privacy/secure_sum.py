"""One secure mean in covey, with real signatures and messages. Times are of the processor.

A tenth of the clients drop out once they have shared their secrets, which costs the most.
"""

import functools
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import jax.numpy as jnp
import numpy as np

import covey as cv
from covey import wire
from covey.compiler.fold import with_secure_sums
from covey.federation import authority, identity
from covey.federation.identity import PEM, Role, is_signed_by_site
from covey.ir.outcome import Outcome
from covey.ir.randomness import root_seed
from covey.privacy.masker import Masker
from covey.privacy.noise import Entropy
from covey.privacy.protocol import Agreement, MaskingStep
from covey.privacy.unmasker import Unmasker
from covey.runtime.server import Server
from covey.runtime.stages import StageRunner

WEIGHT = 600


def measure(clients, size):
    def one_round(state, own, rows):
        mean = cv.aggregators.chain(cv.aggregators.secure(8.0, max_weight=2**20))
        return mean(own, cv.reduce(jnp.add, 0.0, rows)), own, {}

    update = np.random.default_rng(0).normal(size=size).astype("float32")
    algorithm = cv.Algorithm(one_round, update, client_state=update)
    job = cv.Job(algorithm, cv.data.iid(np.full(clients, WEIGHT, "float32"), clients), 1)
    with tempfile.TemporaryDirectory() as folder:
        cohort = Cohort(job, update, Path(folder))
    mean = Server(job.plan).run([update], cohort, root_seed(0), Entropy()).outputs[0]
    seconds, survivors = cohort.seconds, clients - clients // 10
    return {
        "a client, s": sum(seconds["client", step] for step in MaskingStep) / survivors,
        "its masking alone, s": seconds["client", MaskingStep.MASK] / survivors,
        "the coordinator, s": sum(seconds["server", step] for step in MaskingStep),
        "its unmasking alone, s": seconds["server", MaskingStep.UNMASK],
        "upload over float32": cohort.sent[cohort.names[-1]] / update.nbytes,
        "largest error": float(abs(mean - update).max()),
    }


class Cohort:
    def __init__(self, job, update, folder):
        self.names, self.seconds, self.sent = list(job.clients.names), Counter(), Counter()
        (self._exchange,), round, self.outcome = job.plan.exchanges, job.plan.round, Outcome()
        inputs = {round.client_state.vars[0]: update, round.rows: job.clients.table.rows(0)}
        self._encode = functools.partial(StageRunner(self._exchange.task), inputs)
        self._encode(root_seed(0))  # which compiles it
        issuer, self._identities = authority.create(folder, ["localhost"], 1), {}
        for name in self.names:
            member = issuer.sign(identity.enrol(folder / name, name), Role.SITE)
            issuer.hand_out(member, folder / name / identity.CERTIFICATE)
            self._identities[name] = identity.Identity(folder / name)
        check = functools.partial(is_signed_by_site, issuer.certificate, dict.fromkeys(self.names))
        self._agreement = Agreement("", self._exchange.summands, self._exchange.threshold, check)

    def exchange(self, number, sent):
        server, maskers = Unmasker(self._agreement), {}
        dropping = self.names[: len(self.names) // 10]
        for seed, name in enumerate(self.names):
            with self._timed("dropping" if name in dropping else "client", MaskingStep.MASK):
                values = self._encode(root_seed(seed))
                vectors = [np.asarray(values[var]) for var in self._exchange.masked]
            with self._timed("dropping" if name in dropping else "client", MaskingStep.ADVERTISE):
                maskers[name] = Masker(name, vectors, self._agreement, self._signer(name), False)
            self._tell(server, name, wire.dumps(maskers[name].advert))
        while server.step is not MaskingStep.UNMASK:
            with self._timed("server", server.step):
                server.advance()
            for name in (
                n for n in server.asked if server.step < MaskingStep.MASK or n not in dropping
            ):
                with self._timed("server", server.step):
                    question = wire.dumps(server.question(name))
                with self._timed("dropping" if name in dropping else "client", server.step):
                    answer = wire.dumps(maskers[name].answer(wire.loads(question)))
                self._tell(server, name, answer)
        with self._timed("server", server.step):
            return with_secure_sums(self._exchange, [], server.totals()), [{}] * len(server.asked)

    def held(self, var):
        return [None] * len(self.names)

    def _signer(self, name):
        own = self._identities[name]
        return lambda data: (own.member.certificate.public_bytes(PEM), own.sign(data))

    def _tell(self, server, name, message):
        self.sent[name] += len(message)
        with self._timed("server", server.step):
            server.hear(name, wire.loads(message))

    @contextmanager
    def _timed(self, *what):
        start = time.process_time()
        yield
        self.seconds[what] += time.process_time() - start
