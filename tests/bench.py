"""A real site's logic in this process, with a test as its coordinator."""

import asyncio

import numpy as np
from deployment import covey, submission

from covey import wire
from covey.federation.identity import Identity
from covey.federation.messages import Cause, Progress, Task
from covey.federation.offers import SignedOffer
from covey.site.answers import LoadedQuestions
from covey.site.engines import Engines
from covey.site.history import History
from covey.site.jobs import Site, SiteJob
from covey.site.notices import Notices
from covey.site.orders import Context, failing_as
from covey.site.settings import read_settings
from covey.site.tasks import SiteTask
from covey.site.work import LoadedJob
from covey.wire.messages import Payload, PayloadKind


class Bench:
    """A site whose coordinator is this object. Unless `real`, its engine is in this process."""

    def __init__(self, federation, rows=(1, 2), real=False, **settings):
        self.admin = federation.admin
        self.settings = s = read_settings(federation.add_site("north", rows, **settings))
        self.context = Context(
            "north", s.data, s.python, s.policy.min_rows, s.policy.min_cell, str(s.state)
        )
        self.history = History(s.state)
        federation.callback(self.history.close)
        self.engine = Engines(self.context, s) if real else self
        self.site = Site(
            s, Identity(s.folder), self, self.history, self.engine, self, Notices([], s.state)
        )
        self.sent, self.tasks = [], 0

    async def offer(self, job, change=lambda offer: offer, signer=None, id=None, **terms):
        offer = change(submission(job, self.admin, **terms).offer.offer())
        self.plan, self.given = job.plan, SignedOffer.by(Identity(signer or self.admin), offer)
        return await self._review(id)

    async def ask_question(self, offer):
        self.given = SignedOffer.by(Identity(self.admin), offer)
        return await self._review(None)

    async def roll_call(self):
        """Begin the question. Gives the cause if the site cannot."""
        sent = await self.do(np.frombuffer(wire.dumps({"told": None}), np.uint8))
        return sent if isinstance(sent, Cause) else Cause.DONE

    async def _review(self, id):
        self.job = SiteJob(id or self.given.id(), self.site)
        self.site.jobs[self.job.id] = self.job
        await self.job.review()
        return self.job.verdict()

    async def restart(self):
        """The job as the site knows it after starting again."""
        self.job = self.site.jobs[self.job.id] = SiteJob(self.job.id, self.site)
        await self.job.review()

    def begin(self, *values, exchange=0, after=None, round=1, id=None, step=0):
        self.tasks += 1
        task = Task(
            id or f"{self.tasks:032x}", self.job.id, "train", round, exchange, after, bytes(8), step
        )
        self.given = (
            values[0] if step else Payload(PayloadKind.DOWNLOAD, task.place(), list(values))
        )
        return SiteTask(task, self.job, None)

    async def do(self, *values, **task):
        """The arrays or the record that was sent, or the cause that was reported."""
        await self.begin(*values, **task).running
        return self.sent[-1]

    async def deposit(self):
        return True

    async def run(self, order, scope):
        with failing_as(Cause.CRASHED):
            if order.overlaps is not None:
                return LoadedQuestions(self.context).carry_out(order)
            return LoadedJob(order.job, self.context).carry_out(order)

    async def fetch(self, path, target, limit, sync=False):
        wire.dump(self.given, target)

    async def tell(self, method, path, data):
        self.report = data
        self.sent.append(data.cause)

    async def ask(self, method, path, kind, data, **_):
        message = wire.loads(b"".join([block async for block in data]))
        self.sent.append(message.values if isinstance(message, Payload) else message)
        return Progress(0, complete=True)


def verdict(federation, job, *, rows=(1, 2), policy=None, settings=None, **options):
    bench = Bench(federation, rows, policy=policy, **settings or {})
    cause = asyncio.run(bench.offer(job, **options))
    return cause, covey("review", bench.settings.folder)[1]
