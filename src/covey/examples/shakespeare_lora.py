"""Fine-tune a language model with LoRA on Shakespeare, with a client for each speaking role.

`python shakespeare_lora.py` trains into runs/lora and saves the adapter there for PEFT. It needs
`pip install torch transformers peft`.
The variable SHAKESPEARE names Andrej Karpathy's "Tiny Shakespeare", which is input.txt by default.
BASE_MODEL, ROUNDS, OUT and FREEZE_A=1 change the settings below. ROLES=4 keeps the longest four.

With FEDERATION=FOLDER, it submits as that member, and trains into runs/sites on real sites' own
text. Each site installs this file, and has data sets `train` and `test` whose loader is `read`.
"""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import covey as cv

BASE_MODEL = os.environ.get("BASE_MODEL", "distilbert/distilgpt2")
ROUNDS, FREEZE_A = int(os.environ.get("ROUNDS", 10)), os.environ.get("FREEZE_A") == "1"
FEDERATION = os.environ.get("FEDERATION")
LENGTH, BATCH, STEPS, IGNORED = 64, 4, 4, -100
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

torch.manual_seed(0)  # so that every site makes the same A matrices
tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
base = AutoModelForCausalLM.from_pretrained(BASE_MODEL)
lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, target_modules="all-linear")
lora.fan_in_fan_out = base.config.model_type == "gpt2"  # whose matrices are stored transposed
network = peft.get_peft_model(base, lora).to(DEVICE)
for name, parameter in network.named_parameters():
    if FREEZE_A and "lora_A" in name:
        parameter.requires_grad_(False)
adapter = {name: p for name, p in network.named_parameters() if p.requires_grad}
frozen = {name: p for name, p in network.named_parameters() if not p.requires_grad}


def rows_of(text):
    """Runs of tokens as inputs, and again as labels. The last run is filled up."""
    ids = tokenizer(text, verbose=False).input_ids
    gap = -len(ids) % LENGTH
    x, y = (
        np.reshape(ids + [0] * gap, (-1, LENGTH)),
        np.reshape(ids + [IGNORED] * gap, (-1, LENGTH)),
    )
    return x[y[:, 1] != IGNORED], y[y[:, 1] != IGNORED]  # one token alone predicts nothing


def loss_of(x, y):
    return network(input_ids=x.to(DEVICE), labels=y.to(DEVICE)).loss


def train(weights, data, seed):
    """One client's turn with the one copy of the network."""
    network.load_state_dict(weights, strict=False)
    network.train()
    torch.manual_seed(seed)
    optimizer = torch.optim.AdamW(adapter.values(), lr=2e-3 if FREEZE_A else 5e-4)
    (x, y), total, tokens = data, 0.0, 0
    for rows in torch.randperm(len(x)).split(BATCH)[:STEPS]:
        loss, count = loss_of(x[rows], y[rows]), int((y[rows, 1:] != IGNORED).sum())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total, tokens = total + loss.item() * count, tokens + count
    return adapter, {"loss": total / tokens, "tokens": tokens}


@torch.no_grad()
def predict(weights, x):
    """Each row's loss, since all its logits would be too many to keep."""
    network.load_state_dict(weights, strict=False)
    network.eval()
    return torch.stack([loss_of(row, row) for row in x.split(1)])


def read(path):
    """A site's loader: the full rows of its own text file."""
    rows = rows_of(path.read_text(encoding="utf-8"))[0][:-1]
    return rows, rows


def simulated():
    """A client for each role, and every hundredth speech for the server to score."""
    speeches, held_out = defaultdict(str), ""
    text = Path(os.environ.get("SHAKESPEARE", "input.txt")).read_text(encoding="utf-8")
    for number, speech in enumerate(text.strip().split("\n\n")):
        if number % 100 == 0:
            held_out += speech + "\n\n"
        else:
            speeches[speech.strip().partition(":")[0]] += speech + "\n\n"
    longest = sorted(speeches, key=lambda role: -len(speeches[role]))
    kept = longest[: int(os.environ.get("ROLES", len(longest)))]
    roles = {role: rows_of(speeches[role]) for role in speeches if role in kept}
    return cv.data.from_clients(roles), rows_of(held_out)[0][:-1]


model = cv.models.from_python(
    adapter,
    train,
    weight_by="tokens",
    frozen=frozen,
    predict=predict,
    loss=lambda by_row, _: by_row.mean(),
)
half = cv.aggregators.bfloat16()
settings = {"base model": BASE_MODEL, "rank": lora.r, "lora_alpha": lora.lora_alpha}
if FEDERATION or "COVEY_AT_SITE" in os.environ:  # which a site sets while it runs this file
    like = rows_of("Any text will do to give the type of the rows.")
    job = cv.Job(
        cv.algorithms.fedavg(model, download=half),  # uploads in bfloat16 could not be masked
        cv.data.at_sites("train", like),
        ROUNDS,
        test=cv.data.at_sites("test", like),
        settings=settings,
    )
else:
    roles, full_rows = simulated()
    job = cv.Job(
        cv.algorithms.fedavg(model, aggregator=half, download=half),
        roles,
        ROUNDS,
        cohort=4,
        test=(full_rows, full_rows),
        metrics={"perplexity": lambda by_row, _: np.exp(by_row.mean())},
        settings=settings,
    )

if __name__ == "__main__":
    out = os.environ.get("OUT", "runs/sites" if FEDERATION else "runs/lora")
    if FEDERATION:
        run = cv.connect(FEDERATION).submit(job, title=f"LoRA for {BASE_MODEL}").wait(out)
    else:
        print(f"perplexity before: {predict({}, torch.tensor(full_rows)).mean().exp():.2f}")
        run = cv.simulate(job, out, on_round=print)
    network.load_state_dict(run.weights, strict=False)
    network.save_pretrained(f"{out}/adapter")
    print(f"perplexity after: {np.exp(run.history[-1]['test_loss']):.2f}")
