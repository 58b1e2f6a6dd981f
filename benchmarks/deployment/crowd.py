"""Light sites in one process. Each has its own certificate and connection, and no engine.

Run as `crowd.py FOLDER...`. They answer the job of job.py with $WORK=move.
"""

import asyncio
import io
import random
import sys
from pathlib import Path

from covey import wire
from covey.federation.identity import Identity
from covey.federation.link import Link, retrying
from covey.federation.messages import Cause, CheckIn, Progress, Reply, Versions
from covey.wire.messages import Payload, PayloadKind

VERSIONS = Versions.here()


async def answer(link, task):
    async with link.request("GET", f"/tasks/{task.id}/download") as response:
        moved = [array + 1 for array in wire.loads(await response.read()).values]
    # As a file, it goes in blocks. Bytes would go in one write, which stalls the other sites.
    upload = io.BytesIO(wire.dumps(Payload(PayloadKind.CONTRIBUTION, task.id, moved)))
    del moved
    await link.ask("PUT", f"/tasks/{task.id}/upload", Progress, data=upload)


async def site(folder):
    async with Link(Identity(folder)) as link:
        jobs = []

        def check_in(held=(), wait=20):
            verdicts = dict.fromkeys(jobs, Cause.DONE)
            said = CheckIn(VERSIONS, ["rows"], verdicts, jobs, list(held), [], wait)
            return link.ask("POST", "/check-in", Reply, data=said)

        while True:
            reply = await retrying(check_in)
            jobs = reply.jobs
            for task in reply.tasks:
                work = asyncio.create_task(answer(link, task))
                while not (await asyncio.wait([work], timeout=15))[0]:
                    await check_in([task.id], 0)  # or a long transfer would pass for absence
                work.result()
            await asyncio.sleep(random.uniform(*reply.come_back))


async def main():
    await asyncio.gather(*(site(Path(folder)) for folder in sys.argv[1:]))


asyncio.run(main())
