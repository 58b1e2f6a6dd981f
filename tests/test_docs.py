"""The manual's code runs, and the tests that it names exist."""

import re
import tomllib

import pytest
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_code_runs_and_prints_what_its_comments_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual"}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out.splitlines()
        for expected in re.findall(r"^\s*print\(.*\)  # (.*)$", code, re.MULTILINE):
            assert expected in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_of_the_repository(page):
    """The site's build checks links too, but it has generated pages, and no README."""
    targets = re.findall(r"\]\(([\w./-]+\.\w+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_tests_that_the_compiler_page_names_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/compiler.md").read_text()))
    code = "".join(path.read_text() for path in (ROOT / "tests").glob("*.py"))
    assert len(named) > 15
    assert named - set(re.findall(r"def (test_\w+)", code)) == set()


def test_the_architecture_page_has_the_layers_and_names_real_files():
    page = (ROOT / "docs/architecture.md").read_text()
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    rows = [row.replace("`, `", " | ") for row in re.findall(r"^\| `(.*?)` \|", page, re.MULTILINE)]
    assert rows == layers[::-1]
    files = re.findall(r"`(\w+/\w+\.py)`", page)
    assert files
    assert [file for file in files if not (ROOT / "src/covey" / file).exists()] == []
