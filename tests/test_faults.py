"""Processes are killed at random moments of a long job, and run many short ones."""

import json
import random
import time

import numpy as np
import psutil
import pytest
from deployment import Deployment, at, until
from site_code import assert_counted_once, counting

SITES = {"north": [1], "south": [2], "east": [3]}


def committed(federation, id):
    path = federation.run_folder(id) / "history.jsonl"
    return path.read_text().split("\n")[:-1] if path.exists() else []


def run_with_faults(federation, faults, **terms):
    """Fifty rounds, in which each of `faults` is called at a random moment. Returns the history."""
    rng, snapshots = random.Random(0), []
    id = federation.submit(counting(at(*SITES), 50), quorum=2, **terms)
    for round, fault in zip(sorted(rng.sample(range(1, 42), len(faults))), faults, strict=True):
        until(lambda: len(committed(federation, id)) >= round, 300, pause=0.002)  # noqa: B023
        time.sleep(rng.uniform(0, 0.05))
        snapshots.append(committed(federation, id))
        fault()
    history = federation.finished(id).history
    assert len(history) == 50
    assert len(snapshots[-1]) < 50
    for lines in snapshots:
        assert list(map(json.loads, lines)) == history[: len(lines)]
    assert_counted_once(history)
    for name in SITES:
        assert "Traceback" not in federation.log(name) + federation.log("coordinator")
    return history


def restarting(federation, name, *options):
    def restart():
        federation.kill(name)
        federation.start(name, *options)

    return restart


@pytest.mark.slow
def test_no_round_is_lost_and_no_contribution_counts_twice(tmp_path):
    with Deployment(tmp_path) as federation:
        federation.start("coordinator")
        for name, rows in SITES.items():
            federation.add_site(name, rows)
            federation.start(name)
        victims = ["north", "coordinator", "south", "east", "coordinator", "north"]
        history = run_with_faults(
            federation, [restarting(federation, v) for v in victims], deadline=1
        )
        assert {record["clients"] for record in history} == {2, 3}


@pytest.mark.slow
def test_memory_stays_flat_over_many_jobs_while_another_goes_on(tmp_path):
    with Deployment(tmp_path) as federation:
        federation.add_site("north", [1])
        for name in ("coordinator", "north"):
            federation.start(name)
        federation.submit(counting(at("north", "absent"), 1), quorum=2)
        sizes = []
        for _ in range(30):
            federation.finished(federation.submit(counting(at("north"), 1)))
            coordinator, site = (psutil.Process(p.pid) for p in federation.processes.values())
            sizes.append([p.memory_info().rss for p in (site, coordinator, *site.children())])
        assert (np.max(sizes[5:], 0) < 1.1 * np.array(sizes[4])).all(), sizes
