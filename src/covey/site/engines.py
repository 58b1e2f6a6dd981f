"""A site's engines. Each runs one kind of work on some data sets, and can reach only those."""

import contextlib
import functools
import os
import re
import shutil
import sys
import time
from pathlib import Path
from typing import Literal, NamedTuple

import xxhash

from covey.site import sandbox
from covey.site.orders import RELEASES, Context, Order, Result, Workspace, snapshots_of
from covey.site.settings import SiteSettings
from covey.site.supervisor import Supervisor
from covey.tabular.statistical_files import catalog_of
from covey.wire.files import explaining

IDLE = 600  # seconds with no job, after which an engine's memory is given back
_MODULE = "covey.site.engine"
_SCRATCH = "scratch"
_SECRETS = re.compile(r"(?i)passw|secret|token|_pwd$|_proxy$")  # in the names of variables


class Scope(NamedTuple):
    """Engines of different kinds work side by side, so that no training holds up a question."""

    kind: Literal["plan", "question", "training"]
    data_sets: tuple[str, ...]


class Engines:
    """Landlock knows a file by its inode. So once a data set's file is replaced, new jobs get a
    new engine, while those that have read the old rows keep theirs.
    """

    def __init__(self, context: Context, settings: SiteSettings) -> None:
        self._context, self._settings = context, settings
        self._all: dict[tuple[Scope, tuple[int, ...]], Supervisor] = {}
        self._kept: dict[Workspace, Supervisor] = {}
        self._used: dict[Supervisor, float] = {}
        shutil.rmtree(settings.state / _SCRATCH, ignore_errors=True)

    async def run(self, order: Order, scope: Scope) -> Result:
        self._kept = {job: engine for job, engine in self._kept.items() if job in order.running}
        if not (engine := self._kept.get(order.job)):
            key = scope, tuple(map(_inode, _files(self._settings, scope)))
            if key not in self._all:
                await self._close([k for k in self._all if k[0] == scope])
                name = xxhash.xxh3_64_hexdigest(repr(key).encode())
                own, limits = self._settings.state / _SCRATCH / name, self._settings.engine
                command = functools.partial(start, self._settings, scope, own)
                self._all.setdefault(key, Supervisor(self._context, limits, own, command))
            engine = self._all[key]
        self._used[engine] = time.monotonic()
        result = await engine.run(order)
        if order.task:
            self._kept[order.job] = engine
        return result

    async def close_idle(self, running: list[Workspace]) -> None:
        self._kept = {job: engine for job, engine in self._kept.items() if job in running}
        now = time.monotonic()
        await self._close([key for key, x in self._all.items() if now - self._used[x] > IDLE])

    async def close(self) -> None:
        for engine in self._all.values():
            await engine.close()

    async def _close(self, keys: list[tuple[Scope, tuple[int, ...]]]) -> None:
        """End those of these engines that no job needs."""
        for key in keys:
            engine = self._all.get(key)
            if engine and not (engine.is_busy or engine in self._kept.values()):
                del self._all[key], self._used[engine]
                await engine.close()


def _files(settings: SiteSettings, scope: Scope) -> list[Path]:
    """The files of a scope's data sets, and the owner's code that it may run."""
    data = [settings.data[name] for name in scope.data_sets]
    paths = [path for each in data for path in (each.file, each.loader_file)]
    catalogs = (catalog_of(Path(each.file)) for each in data if each.file)
    return [Path(path) for path in (*paths, *catalogs, *_python(settings, scope)) if path]


def _python(settings: SiteSettings, scope: Scope) -> list[str]:
    loaders = (settings.data[name].loader_file for name in scope.data_sets)
    return [*filter(None, loaders), *settings.python.values()] * (scope.kind == "plan")


def start(
    settings: SiteSettings, scope: Scope, scratch: Path, module: str = _MODULE
) -> tuple[list[str], dict[str, str]]:
    """An engine's command and its environment, which has none of the site's passwords."""
    state = settings.state
    passwords = {each.password_env for each in settings.data.values()}
    environment = dict(os.environ)
    if not settings.engine.sandbox or sandbox.unavailable():
        return [sys.executable, "-P", "-m", module], environment
    for name in [n for n in environment if n in passwords or _SECRETS.search(n)]:
        del environment[name]
    writes = [scratch, *[state / RELEASES] * (scope.kind != "plan")]
    snapshots = [snapshots_of(state, name) for name in scope.data_sets if settings.data[name].url]
    with explaining(state):
        for folder in (*writes, *snapshots):
            folder.mkdir(0o700, parents=True, exist_ok=True)
    # The owner's code may need what lies beside it.
    own, beside = _files(settings, scope), [Path(file).parent for file in _python(settings, scope)]
    more = [*beside, *map(Path, settings.engine.reads)] * bool(beside)
    others = [each.file for each in settings.data.values() if each.file]
    for file in filter(None, (each.sqlite_file for each in settings.data.values())):
        others += [file + end for end in ("", "-wal", "-journal")]
    barred = {*settings.secrets, state, *map(Path, others)} - set(own)
    if cache := environment.get("JAX_COMPILATION_CACHE_DIR"):
        writes.append(Path(cache))
    access = sandbox.access_to([*own, *more], writes, barred)
    access["reads"] += map(str, [*own, *snapshots])
    return sandbox.command(access, module), environment | {"TMPDIR": str(scratch)}


def _inode(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_ino
    return 0
