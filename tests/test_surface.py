"""What the manual shows and what users have stored stays, unless the changelog says otherwise."""

from pathlib import Path

from surface import NAMES, formats, offered, surface


def pinned(name):
    return {*Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()}


def test_the_names_that_the_manual_shows_stay():
    then, now = pinned("surface.txt"), {*surface()}
    assert sorted(then - now) == [], "a break needs a gain for users, and a step in CHANGELOG.md"
    assert sorted(now - then) == [], "add what the manual now shows to surface.txt"


def test_the_fields_that_are_stored_or_sent_stay():
    then, now = pinned("formats.txt"), {*formats()}
    assert sorted(then - now) == [], "this needs a new version, with a migration and samples"
    assert sorted(now - then) == [], "add new fields to formats.txt"


def test_the_manual_has_every_public_name_flag_and_key():
    named = {line for line in offered() if NAMES.match(line)}
    assert len(named) > 300
    assert sorted(named - {*surface()}) == []
