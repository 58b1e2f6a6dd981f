"""The benchmarks are too slow to run here, but what they import from covey must exist."""

import ast

import pytest
from helpers import ROOT

SCRIPTS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("benchmarks/**/*.py"))


@pytest.mark.parametrize("script", [s for s in SCRIPTS if "from covey" in (ROOT / s).read_text()])
def test_its_imports_from_covey_work(script):
    for node in ast.walk(ast.parse((ROOT / script).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "covey":
            exec(ast.unparse(node), {})
