"""Where a site keeps one job's files. Most are named after the task that made them."""

from collections.abc import Collection
from pathlib import Path
from typing import get_args

from covey.federation.messages import Purpose
from covey.federation.records import Record


class Workspace(Record, frozen=True):
    path: str

    @classmethod
    def of(cls, state: Path, job: str) -> "Workspace":
        return cls(str(state / "jobs" / job))

    @property
    def folder(self) -> Path:
        return Path(self.path)

    @property
    def offer(self) -> Path:
        return self.folder / "offer.covey"

    def beside(self, job: str) -> "Workspace":
        return Workspace(str(self.folder.with_name(job)))

    def fingerprint(self, purpose: Purpose) -> Path:
        return self.folder / f"{purpose}-rows.covey"

    def download(self, task: str) -> Path:
        return self.folder / f"{task}.download"

    def upload(self, task: str) -> Path:
        return self.folder / f"{task}.upload"

    def unmasked(self, task: str) -> Path:
        return self.folder / f"{task}.unmasked"

    def kept(self, task: str) -> Path:
        return self.folder / f"{task}.kept"

    def all_kept(self) -> list[str]:
        return [path.stem for path in self.folder.glob("*.kept")]

    def clear(self, but_kept: Collection[str | None]) -> None:
        staying = {self.offer, *map(self.fingerprint, get_args(Purpose))}
        staying |= {self.kept(task) for task in but_kept if task}
        for path in set(self.folder.glob("*")) - staying:
            path.unlink(missing_ok=True)
