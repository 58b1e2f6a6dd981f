"""The benchmarks are too slow to run here, but what they import must exist."""

import ast
import runpy

import pytest
from helpers import ROOT

SCRIPTS = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("benchmarks/**/*.py"))


@pytest.mark.parametrize("script", [s for s in SCRIPTS if "from covey" in (ROOT / s).read_text()])
def test_its_imports_from_covey_work(script):
    for node in ast.walk(ast.parse((ROOT / script).read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "covey":
            exec(ast.unparse(node), {})


def test_their_imports_from_each_other_exist():
    trees = {ROOT / script: ast.parse((ROOT / script).read_text()) for script in SCRIPTS}
    defined = {}
    for path, tree in trees.items():
        functions = {getattr(node, "name", None) for node in tree.body}
        stored = (n for n in ast.walk(tree) if isinstance(getattr(n, "ctx", None), ast.Store))
        defined.setdefault(path.stem, set()).update(
            functions, (getattr(n, "id", "") for n in stored)
        )
    imports = [
        n for tree in trees.values() for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)
    ]
    wanted = {(n.module, name.name) for n in imports if n.module in defined for name in n.names}
    assert wanted
    assert not {(module, name) for module, name in wanted if name not in defined[module]}


def test_switching_a_pass_off_changes_what_its_benchmark_measures():
    benchmark = runpy.run_path(str(ROOT / "benchmarks/compiler.py"))
    for name, what, measure in benchmark["MEASURES"]:
        with benchmark["switched_off"](name):
            off = None if what.startswith("milliseconds") else measure()
        assert off is None or off > measure()
