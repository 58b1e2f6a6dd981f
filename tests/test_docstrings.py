"""Every public function and class documents its arguments, and has an example that runs."""

import doctest
import enum
import inspect
import re

import numpy as np
import pytest
from surface import NEVER_CALLED, public

import covey as cv

PUBLIC = {name: x for name, x in public() if inspect.isfunction(x) or inspect.isclass(x)}


@pytest.mark.parametrize("name", PUBLIC)
def test_each_argument_is_described(name):
    value = PUBLIC[name]
    text = inspect.cleandoc(value.__doc__ or "")
    assert "\nExamples:\n" in text
    is_built_in = inspect.isclass(value) and (issubclass(value, enum.Enum | BaseException))
    if name not in NEVER_CALLED and not is_built_in:
        described = set(re.findall(r"^    \**(\w+): ", text, re.MULTILINE))
        parameters = inspect.signature(value).parameters.values()
        wanted = {p.name for p in parameters if "Never" not in str(p.annotation)}
        assert {name for name in wanted - described if not name.startswith("_")} == set()


@pytest.mark.parametrize("name", PUBLIC)
def test_its_example_runs_and_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"cv": cv, "np": np, "__name__": "example"}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__ or "", names, name, None, 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    failed, tried = doctest.DocTestRunner(optionflags=flags).run(example)
    assert (failed, tried > 0) == (0, True)
