"""Boosted trees in the JSON format of XGBoost 3.2's models."""

import itertools
import re
from typing import Any

import msgspec
import numpy as np

from covey.errors import CoveyError
from covey.tabular.models import Model
from covey.tabular.trees.ensemble import features_of

_NO_PARENT = 2**31 - 1


def for_xgboost(model: Model) -> bytes:
    """The model for `xgboost.Booster`. It has zeros where XGBoost would keep gains and Hessians."""
    if not model.has_trees:
        raise CoveyError('only a model of kind = "trees" can be exported to XGBoost')
    preparation, base = model.preparation, model.params["base"]
    names, classes = features_of(preparation), len(preparation.classes)
    objective: dict[str, Any] = {"reg_loss_param": {"scale_pos_weight": "1"}}
    if classes > 2:
        objective = {"softmax_multiclass_param": {"num_class": str(classes)}}
    name = "multi:softprob" if classes > 2 else "binary:logistic" if classes else "reg:squarederror"
    scale = preparation.scales.get(preparation.label)
    base = scale.center + scale.spread * base if scale else base
    base = 1 / (1 + np.exp(-base)) if classes == 2 else base
    ends = itertools.pairwise(model.params["starts"].tolist())
    sets = iter(np.unpackbits(model.params["categories"], 1))
    unit = scale.spread if scale else 1
    trees = [_tree(model, slice(*each), unit, sets) | {"id": i} for i, each in enumerate(ends)]
    booster = {
        "cats": _names_of_categories(model),
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": list(range(0, len(trees) + 1, len(base))),
        "tree_info": [i % len(base) for i in range(len(trees))],
        "trees": trees,
    }
    columns = dict.fromkeys(preparation.numbers) | preparation.categories
    learner = {
        "attributes": {"columns": msgspec.json.encode(columns).decode()},
        "feature_names": [re.sub(r"[\[\]<]", "_", name) for name in names],  # which it forbids
        "feature_types": ["c" if name in preparation.categories else "float" for name in names],
        "gradient_booster": {"name": "gbtree", "model": booster},
        "learner_model_param": {
            "base_score": str(base.tolist()),
            "boost_from_average": "0",
            "num_class": str(classes * (classes > 2)),
            "num_feature": str(len(names)),
            "num_target": "1",
        },
        "objective": {"name": name, **objective},
    }
    return msgspec.json.encode({"learner": learner, "version": [3, 2, 0]})


def _tree(model: Model, nodes: slice, unit: float, sets: Any) -> dict[str, Any]:
    preparation, feature = model.preparation, model.params["feature"][nodes].astype(int)
    is_leaf, size = feature < 0, len(feature)
    left = np.where(is_leaf, -1, model.params["left"][nodes].astype(int))
    values = (model.params["value"][nodes] * np.where(is_leaf, unit, 1)).astype(np.float32)
    parents = np.full(size, _NO_PARENT)
    parents[left[~is_leaf]] = parents[left[~is_leaf] + 1] = np.flatnonzero(~is_leaf)
    counts = [0] * len(preparation.numbers) + list(map(len, preparation.categories.values()))
    is_set = feature >= len(preparation.numbers)
    rights = [np.flatnonzero(next(sets)[: counts[i]] == 0).tolist() for i in feature[is_set]]
    # XGBoost refuses an empty set, so one that only missing values leave has no real category.
    rights = [each or [counts[i]] for each, i in zip(rights, feature[is_set], strict=True)]
    return {
        "base_weights": (values * is_leaf).tolist(),
        "categories": list(itertools.chain(*rights)),
        "categories_nodes": np.flatnonzero(is_set).tolist(),
        "categories_segments": list(itertools.accumulate(map(len, rights), initial=0))[:-1],
        "categories_sizes": list(map(len, rights)),
        "default_left": model.params["missing_left"][nodes].astype(int).tolist(),
        "left_children": left.tolist(),
        "right_children": (left + ~is_leaf).tolist(),
        "parents": parents.tolist(),
        "split_conditions": values.tolist(),
        "split_indices": feature.clip(0).tolist(),
        "split_type": is_set.astype(int).tolist(),
        "loss_changes": [0.0] * size,
        "sum_hessian": [0.0] * size,
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(len(counts)),
            "num_nodes": str(size),
            "size_leaf_vector": "1",
        },
    }


def _names_of_categories(model: Model) -> dict[str, Any]:
    """By which XGBoost matches a data frame's categories, whatever their order."""
    preparation = model.preparation
    if not preparation.categories:
        return {"enc": [], "feature_segments": [], "sorted_idx": []}
    listed = [*([] for _ in preparation.numbers), *preparation.categories.values()]
    columns = [[text.encode() for text in texts] for texts in listed]

    def encoded(texts: list[bytes]) -> dict[str, list[int]]:
        offsets = itertools.accumulate(map(len, texts), initial=0) if texts else ()
        return {"offsets": [*offsets], "values": np.frombuffer(b"".join(texts), "i1").tolist()}

    return {
        "enc": list(map(encoded, columns)),
        "feature_segments": list(itertools.accumulate(map(len, columns), initial=0)),
        "sorted_idx": [i for x in columns for i in sorted(range(len(x)), key=x.__getitem__)],
    }
