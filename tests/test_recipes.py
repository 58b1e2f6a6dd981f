"""One round of six real models equals a loop written by hand, simulated and at real sites."""

import by_hand
import pytest
from by_hand import assert_same_weights
from deployment import covey
from helpers import ROOT, slow_except
from recipes import RECIPES, job_of, optimizer_of, recipe

import covey as cv


def by_loop(name):
    module, loss, datasets, collate = recipe(name)
    return by_hand.fedavg(module, loss, datasets, optimizer_of, batch_size=8, collate_fn=collate)


@pytest.mark.parametrize("name", slow_except(RECIPES, ["unet"]))
def test_a_simulation(name):
    weights, first = cv.simulate(job_of(recipe(name))).weights, recipe(name).module
    assert_same_weights(weights, by_loop(name))
    assert max((weights[n] - x).abs().max() for n, x in first.named_parameters()) > 5e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_rehearsal_whose_sites_run_no_python_but_their_loaders(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    file = tmp_path / "job.py"
    file.write_text(f"import recipes\njob = recipes.job_of(recipes.recipe({name!r}))")
    code, printed = covey("rehearse", file, "--out", tmp_path / "run")[:2]
    assert code == 0, printed
    assert "Python" not in printed
    assert_same_weights(cv.open_run(tmp_path / "run").weights, by_loop(name))
