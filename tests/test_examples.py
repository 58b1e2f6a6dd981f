"""The examples that reproduce published results on real data."""

import runpy
import sys

from helpers import ROOT


def test_heart_disease_gives_the_published_counts(shared, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", str(shared / "data/heart-disease")])
    runpy.run_path(str(ROOT / "examples/heart_disease.py"))
    assert capsys.readouterr().out.split()[1::2] == ["78/104", "67/89", "12/16", "27/45"]
