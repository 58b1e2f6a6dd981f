"""The examples that reproduce published results on real data."""

import gzip
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import recipes
import torch
from helpers import ROOT
from matplotlib import pyplot

import covey as cv

SWEEP = ROOT / "src/covey/examples/fashion_mnist_sweep.py"


def test_heart_disease_gives_the_published_counts(shared, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example", str(shared / "data/heart-disease")])
    runpy.run_path(str(ROOT / "benchmarks/results/heart_disease.py"))
    assert capsys.readouterr().out.split()[1::2] == ["78/104", "67/89", "12/16", "27/45"]


@pytest.mark.slow
@pytest.mark.parametrize("freeze_a", ["0", "1"])
def test_lora_lowers_perplexity_and_peft_loads_the_adapter(freeze_a, shared, tmp_path):
    import peft
    import transformers

    text = shared / "data/shakespeare/input.txt"
    settings = {"SHAKESPEARE": str(text), "ROUNDS": "1", "FREEZE_A": freeze_a}
    command = [sys.executable, ROOT / "src/covey/examples/shakespeare_lora.py"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | settings, check=True)
    (record,) = cv.open_run(tmp_path / "runs/lora").history

    name = "distilbert/distilgpt2"
    held_out = "".join(f"{s}\n\n" for s in text.read_text().strip().split("\n\n")[::100])
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(held_out).input_ids)

    @torch.no_grad()
    def perplexity(network):
        rows = ids[None].split(64, dim=1)[:-1]
        return np.exp(np.mean([network(input_ids=row, labels=row).loss for row in rows]))

    before = perplexity(base := transformers.AutoModelForCausalLM.from_pretrained(name))
    tuned = peft.PeftModel.from_pretrained(base, tmp_path / "runs/lora/adapter")
    assert record["test_perplexity"] == pytest.approx(perplexity(tuned), rel=1e-3)
    assert record["test_perplexity"] < 0.97 * before
    sent = "lora_B" if freeze_a == "1" else "lora_"
    size = sum(p.numel() for name, p in tuned.named_parameters() if sent in name)
    assert record["bytes_up"] == pytest.approx(4 * 2 * size, rel=1e-3)


@pytest.fixture
def fashion_mnist(tmp_path, monkeypatch):
    """A working folder in which torchvision finds the images, and so downloads nothing."""
    images, raw = Path("/usr/share/datasets/fashion-mnist"), tmp_path / "data/FashionMNIST/raw"
    if not images.is_dir():
        pytest.skip("Debian's package dataset-fashion-mnist is not installed")
    raw.mkdir(parents=True)
    for file in images.glob("*-ubyte.gz"):
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "torchvision", recipes.torchvision())


@pytest.mark.slow
def test_fashion_mnist_is_short_and_learns(fashion_mnist):
    file = ROOT / "src/covey/examples/fashion_mnist.py"
    run = cv.simulate(runpy.run_path(str(file))["job"], on_round=lambda line: line["round"] == 10)
    assert run.history[-1]["test_accuracy"] > 0.6
    assert len(file.read_text().splitlines()) < 40


def test_the_pytorch_page_quotes_the_sweep_as_it_is():
    (quoted,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.DOTALL)
    assert SWEEP.read_text().endswith(quoted)


@pytest.mark.slow
def test_the_sweep_tells_three_algorithms_apart_and_draws_its_figures(fashion_mnist):
    table = runpy.run_path(str(SWEEP))["comparison"].table
    last = {
        name: [cv.open_run(f"runs/fashion/{name}-{seed}").history[-1] for seed in range(3)]
        for name in ("fedavg", "fedadam", "ditto")
    }
    scores = {name: [line["test_accuracy"] for line in lines] for name, lines in last.items()}
    means = sorted(map(np.mean, scores.values()))
    assert sorted(table["test_accuracy"]) == pytest.approx(means)
    assert means[0] > 0.5
    assert min(scores["ditto"]) > max(scores["fedavg"] + scores["fedadam"]) + 0.1
    assert all(pyplot.imread(f"{name}.png").std() > 0.05 for name in ("accuracy", "partition"))
