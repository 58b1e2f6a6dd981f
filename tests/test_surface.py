"""What a release promises stays, and the manual names it."""

import re
from pathlib import Path

from helpers import ROOT
from surface import surface

PINNED = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()


def test_the_surface_is_what_was_pinned():
    now = surface()
    assert sorted({*PINNED} - {*now}) == [], "users' programs and files rely on these"
    assert sorted({*now} - {*PINNED}) == [], "if these are to last, add them to surface.txt"


def test_the_manual_has_every_name_flag_and_key():
    manual = " ".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    patterns = r"cv\.[\w.]*?(\w+)$", r"covey.* (--[\w-]+)", r"\w+\.toml\S*\.(\w+)( =.*)?$"
    named = {found[1] for line in PINNED for p in patterns if (found := re.match(p, line))}
    assert len(named) > 200
    assert named - set(re.findall(r"--[\w-]+|\w+", manual)) == {"__call__"}
