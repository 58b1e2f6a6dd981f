"""Boosted trees as the arrays that a model's file holds, and their outputs.

`base` has the first value of each output, and each round adds one tree for each. A tree's nodes lie
from one of `starts` to the next. A node has a `feature`, which is -1 at a leaf, and a `value`: a
leaf's own, or else the threshold below which a number goes to the child `left`. That is counted
from the tree's root, and the right child follows it. `missing_left` says where no value goes. Each
split of a category has a line of `categories`, whose bits mark those that go left.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.tabular.expressions import Numbers
from covey.tabular.preparation import Preparation
from covey.tabular.selection import Selected

Trees = dict[str, NDArray[Any]]
Inputs = NDArray[np.float32]

MAX_BINS = 255  # of a feature, beside the one for its missing values
BEYOND = np.float32(3e38)  # a threshold that every number is below
_LARGEST = 1e38
_OF_NODES = {"feature": "i2", "value": "f4", "left": "u2", "missing_left": "?"}


def no_trees(base: Numbers) -> Trees:
    nodes = {name: np.zeros(0, dtype) for name, dtype in _OF_NODES.items()}
    rest: Trees = {"starts": np.zeros(1, np.int32), "categories": np.zeros((0, 32), np.uint8)}
    return {"base": base, **nodes, **rest}


def extended(trees: Trees, more: Sequence[Trees]) -> Trees:
    """With further trees, each of which has only its nodes and its `categories`."""
    ends = trees["starts"][-1] + np.cumsum([len(tree["feature"]) for tree in more], dtype=np.int32)
    names = *_OF_NODES, "categories"
    joined = {name: np.concatenate([each[name] for each in (trees, *more)]) for name in names}
    return trees | joined | {"starts": np.append(trees["starts"], ends)}


def first_rounds(trees: Trees, rounds: int, numbers: int) -> Trees:
    """The trees of so many rounds. The features from `numbers` on are categories."""
    starts = trees["starts"][: 1 + rounds * len(trees["base"])]
    nodes = {name: trees[name][: starts[-1]] for name in _OF_NODES}
    categories = trees["categories"][: np.count_nonzero(nodes["feature"] >= numbers)]
    return trees | nodes | {"starts": starts, "categories": categories}


def features_of(preparation: Preparation) -> list[str]:
    return [*preparation.numbers, *preparation.categories]


def input_of(preparation: Preparation, rows: Selected, name: str) -> Inputs:
    """A number in single precision, as XGBoost takes it, or a category's place. Or else NaN."""
    if (column := preparation.schema.columns[name]).kind == "number":
        return rows.numbers(name).clip(-_LARGEST, _LARGEST).astype(np.float32)
    codes = rows.coded(name).among(column.categories or [])
    return np.where(codes < 0, np.float32("nan"), codes.astype(np.float32))


def margins_of(trees: Trees, x: Inputs, numbers: int) -> Numbers:
    """For each output, its value in each row of `x`."""
    from covey.tabular.trees import kernels

    margins, is_set = np.repeat(trees["base"][:, None], len(x), 1), trees["feature"] >= numbers
    nodes = (np.array(trees[name]) for name in ("starts", *_OF_NODES))
    lines, sets = np.where(is_set, is_set.cumsum() - 1, -1), np.unpackbits(trees["categories"], 1)
    kernels.add_trees(x, *nodes, lines, sets.view(bool), margins)
    return margins


def are_valid(trees: Trees, preparation: Preparation, outputs: int) -> bool:
    """Whether every path of these arrays stays inside them, and ends at a leaf."""
    like, numbers = no_trees(np.zeros(outputs)), len(preparation.numbers)
    forms = ({n: (x.dtype, x.ndim, x.shape[1:]) for n, x in t.items()} for t in (trees, like))
    if next(forms) != next(forms) or len(trees["base"]) != outputs:
        return False
    starts, feature = trees["starts"].astype(np.int64), trees["feature"]
    sizes, is_split = np.diff(starts), feature >= 0
    if starts[:1].tolist() != [0] or (sizes < 1).any() or len(sizes) % outputs:
        return False
    if any(len(trees[name]) != starts[-1] for name in _OF_NODES):
        return False
    places, left = np.arange(len(feature)) - starts[:-1].repeat(sizes), trees["left"].astype(int)
    return bool(
        ((places < left) & (left + 1 < sizes.repeat(sizes)))[is_split].all()
        and (feature < len(features_of(preparation))).all()
        and len(trees["categories"]) == np.count_nonzero(feature >= numbers)
        and all(len(texts) <= MAX_BINS for texts in preparation.categories.values())
    )
