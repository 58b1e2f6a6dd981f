"""A job with all that a checkpoint must hold: sampling, momentum, client state and a ledger.

Run as a script, it takes a folder, a fault and a number: `kill N` ends the process at its Nth
operation on the folder, and `full N` lets no file grow past N bytes from the third round on. With
several numbers, each has a process and a subfolder, and the exit codes are printed.
"""

import importlib
import os
import resource
import signal
import sys

import jax
import numpy as np
import optax

import covey as cv

PRIVATE = cv.aggregators.chain(cv.aggregators.clip(9.0), cv.aggregators.gaussian(1.0, delta=1e-5))
MOMENTUM = optax.sgd(0.5, momentum=0.9)


def make_job(rounds=10, noise=0.1, start=0.0, rows=20, **options):
    def one_round(state, visits, rows):
        def pull(params, total, visits, key):
            return params - total / 4 + noise * visits * jax.random.normal(key, params.shape)

        def update(state, gradient):
            updates, optimizer = MOMENTUM.update(gradient, state["optimizer"])
            return {"params": state["params"] + updates, "optimizer": optimizer}

        params, total = cv.broadcast(state.params), cv.reduce(jax.numpy.add, 0.0, rows)
        gradient = PRIVATE(cv.map(pull, params, total, visits, cv.key(cv.CLIENTS)))
        metrics = {"train_loss": abs(gradient[0]), "visits": cv.sum(visits + 1)}
        metrics["so_that_the_history_outgrows_the_log_of_states"] = gradient[1]
        return cv.map(update, state, gradient), visits + 1, metrics

    params = np.full(3, start, "float32")
    state = {"params": params, "optimizer": MOMENTUM.init(params)}
    clients = cv.data.iid(np.arange(rows, dtype="float32"), 5)
    algorithm = cv.Algorithm(one_round, state, client_state=0)
    return cv.Job(algorithm, clients, rounds, **{"cohort": 2, "seed": 0, **options})


def run(folder, fault, number):
    job, seen = make_job(), []

    def kill_at_the_chosen_operation(event, args):
        if event in ("open", "os.link", "os.rename") and str(args[0]).startswith(folder):
            seen.append(event)
            if len(seen) == number:
                os.kill(os.getpid(), signal.SIGKILL)

    def fill_the_disk(record):
        if fault == "full" and record["round"] == 2:
            resource.setrlimit(resource.RLIMIT_FSIZE, (number, number))

    if fault == "kill":
        sys.addaudithook(kill_at_the_chosen_operation)
    cv.simulate(job, folder, on_round=fill_the_disk)


if __name__ == "__main__":
    folder, fault, *numbers = sys.argv[1:]
    if len(numbers) == 1:
        sys.exit(run(folder, fault, int(numbers[0])))
    for name in ("covey.simulator.simulation", "dp_accounting"):  # once, and before JAX starts
        importlib.import_module(name)
    for number in numbers:
        if not os.fork():
            sys.exit(run(f"{folder}/{number}", fault, int(number)))
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
