"""A model's name, size and layers."""

from collections import Counter
from typing import Any

import jax

from covey.describing.calls import in_words

_LONGEST_LIST = 500  # characters, beyond which layers are counted and not listed


def model_in_words(name: str, params: Any) -> str:
    count = sum(x.size for x in jax.tree.leaves(params))
    size = f"{count:,} trained parameter{'s' * (count != 1)}"
    return size if name == "a function" else f"{name}, {size}"


def module_in_words(module: Any, loss: Any, params: Any) -> dict[str, str]:
    """A PyTorch module. Its layers are in the order in which it holds them."""
    leaves = [each for each in module.modules() if next(each.children(), None) is None]
    texts = list(map(_layer_in_words, leaves))
    if len(layers := ", ".join(texts)) > _LONGEST_LIST:
        counts = Counter(
            type(each).__name__ if next(each.parameters(), None) is not None else text
            for each, text in zip(leaves, texts, strict=True)
        )
        layers = ", ".join(f"{count} \u00d7 {text}" for text, count in counts.items())
    name = _layer_in_words(module) if leaves == [module] else in_words(module).removesuffix("()")
    found = {"model": model_in_words(name, params), "layers": layers * (leaves != [module])}
    return found | {"loss": in_words(loss)}


def _layer_in_words(layer: Any) -> str:
    is_standard = type(layer).__module__.startswith("torch.")
    return f"{type(layer).__name__}({layer.extra_repr()})" if is_standard else in_words(layer)
