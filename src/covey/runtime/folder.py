"""The run folder."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from covey.errors import mistake
from covey.ir import trees
from covey.types.analysis import leaves


class RunFolder:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            (path / "history.jsonl").touch(exist_ok=False)
        except OSError as error:
            raise mistake(
                f"cannot start a run in {path}: {error}", "Choose a new folder."
            ) from None

    def add(self, record: dict[str, Any]) -> None:
        with (self._path / "history.jsonl").open("ab") as history:
            history.write(msgspec.json.encode(record) + b"\n")

    def save_model(self, weights: Any) -> None:
        type, arrays = trees.describe(weights, trees.tensor_type)
        names = [path or "weights" for path, _ in leaves(type)]
        named = dict(zip(names, map(np.asarray, arrays), strict=True))
        safetensors.numpy.save_file(named, self._path / "model.safetensors")
