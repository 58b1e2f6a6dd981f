"""The page on LoRA works as it is typed, and a site's own Python is easy to get right."""

import asyncio
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from bench import Bench
from deployment import Deployment, covey
from helpers import ROOT
from pages import blocks_of, type_in

import covey as cv
from covey.federation.messages import Cause
from covey.job.installed import python_names, run_file, supplied
from covey.site import sandbox
from covey.site.own_code import run_own
from covey.types import CLIENTS

SITES, BASE = ("north", "south"), "distilbert/distilgpt2"
# The reader waits for the hash. Nothing from here on may need the submitter's text.
PAUSE = """
rm input.txt north.txt south.txt
for site in north south; do
  until covey review $site | grep -q "covey approve"; do kill -0 $!; sleep 2; done
done
HASH=$(covey review north | grep -o '[0-9a-f]\\{64\\}')
"""


@pytest.mark.slow
def test_two_sites_train_an_adapter_that_peft_loads(shared, tmp_path, monkeypatch):
    import transformers

    shutil.copy(shared / "data/shakespeare/input.txt", tmp_path)
    monkeypatch.setenv("ROUNDS", "1")
    monkeypatch.chdir(tmp_path)
    pauses = {"shakespeare_lora.py &": PAUSE, "kill $(jobs": "mv runs/sites/adapter saved\n"}
    blocks = blocks_of("language-models.md", pauses)
    Path("site.toml").write_text(blocks["toml"])
    type_in(blocks["sh"].replace(" HASH;", " $HASH;"), tmp_path, Path(sys.executable).parent, 1200)
    assert Path("runs/lora/adapter/adapter_config.json").exists()
    saved, made = (Path(x, "adapter_model.safetensors") for x in ("saved", "runs/sites/adapter"))
    assert saved.read_bytes() == made.read_bytes()
    assert "Jobs run in a sandbox" in Path("north.log").read_text()

    tokenizer = transformers.AutoTokenizer.from_pretrained(BASE)
    texts = (torch.tensor([tokenizer(Path(s, "test.txt").read_text()).input_ids]) for s in SITES)
    rows = torch.cat([row for ids in texts for row in ids.split(64, dim=1)[:-1]])

    @torch.no_grad()
    def perplexity(network):
        return np.exp(np.mean([network(input_ids=x, labels=x).loss for x in rows.split(1)]))

    exec(blocks["py"], loaded := {})
    (record,) = cv.open_run("runs/sites").history
    after = perplexity(tuned := loaded["tuned"])
    assert np.exp(record["test_loss"]) == pytest.approx(after, rel=1e-3)
    with tuned.disable_adapter():
        assert after < 0.97 * perplexity(tuned)


@pytest.mark.slow
def test_a_site_also_has_the_code_of_the_simulated_job(shared, monkeypatch):
    """A rehearsal needs this, since its sites run the script's other branch."""
    monkeypatch.setenv("SHAKESPEARE", str(shared / "data/shakespeare/input.txt"))
    monkeypatch.setenv("ROLES", "4")
    script = ROOT / "src/covey/examples/shakespeare_lora.py"
    plan = run_file(script)["job"].for_sites().plan
    monkeypatch.setenv("SHAKESPEARE", "absent.txt")
    assert python_names(plan, CLIENTS) == ["train"]
    assert supplied(plan, CLIENTS, {"train": script}, "train", run_own) is not plan


JOB = """
import os
import numpy as np
import covey as cv

print("it ran", "at a site" * ("COVEY_AT_SITE" in os.environ))

def read(path):
    return np.float32(path.read_text().split())

def train(weights, rows):
    return rows.mean(), {"loss": 0.0}

model = cv.models.from_python(np.float32(0), train)
rows = cv.data.at_sites("rows", like=np.float32([0]), sites=["north"])
job = cv.Job(cv.algorithms.fedavg(model), rows, 1)
"""
DATA = {"rows": {"file": "../rows.txt", "loader": "job.py:read", "row": "float32"}}


def test_a_loader_is_given_its_file_and_shares_one_run_of_the_jobs(tmp_path, capsys):
    with Deployment(tmp_path) as federation:
        bench = Bench(federation, data=DATA, python={"train": "job.py"})
        (file := bench.settings.folder / "job.py").write_text(JOB)
        (bench.settings.folder / "../rows.txt").write_text("1 2 6")
        job = run_file(file)["job"]

        async def run():
            assert await bench.offer(job) is Cause.DONE
            assert capsys.readouterr().out == "it ran \nit ran at a site\n"
            down = (var.type.member for var in job.plan.exchanges[0].down)
            return await bench.do(*(np.zeros(each.shape, each.numpy) for each in down))

        assert [np.sum(x) for x in asyncio.run(run())] == [0 - 3, 3, 0]  # old less new, rows, loss
        assert capsys.readouterr().out == "it ran at a site\n"  # the bench loads for each task


LOADER = """
import os, numpy as np
def read(path):
    if "COVEY_SANDBOX" in os.environ:
        assert os.environ["HF_HUB_OFFLINE"] == "1" and not open(os.environ["HF_TOKEN_PATH"]).read()
    return np.float32(path.read_text().split()) * np.loadtxt({model!r}, "float32")
"""


@pytest.mark.skipif(bool(sandbox.unavailable()), reason="this machine has no sandbox")
def test_preflight_finds_what_the_sandbox_keeps_from_a_loader(tmp_path):
    (model := tmp_path / "model.txt").write_text("2")
    with Deployment(tmp_path) as federation:
        site = federation.add_site("north", (1, 2), data=DATA)
        (site / "job.py").write_text(LOADER.format(model=str(model)))
        (site / "../rows.txt").write_text("1 2 6")
        (site / "certificate.pem").unlink()  # so that no coordinator is dialled
        found = covey("preflight", site)[1]
        assert "`rows` has 3 rows of float32" in found
        assert f"{site}/job.py:6: PermissionError" in found
        assert "`engine.reads`" in found
        with (site / "site.toml").open("a") as settings:
            settings.write(f'\n[engine]\nreads = ["{model}"]\n')
        assert "they also run in the sandbox" in covey("preflight", site)[1]
