"""A job with all that a checkpoint must hold: sampling, noise, server momentum and client state.

Run as a script, it takes a folder and perhaps a fault: `kill N` ends the process at its Nth
operation on the folder, and `full N` lets no file grow past N bytes from the third round on.
"""

import os
import resource
import signal
import sys

import jax
import numpy as np
import optax

import covey as cv

MOMENTUM = optax.sgd(0.5, momentum=0.9)


def make_job(rounds=10, noise=0.1, start=0.0, rows=20, **options):
    def one_round(state, visits, rows):
        def pull(params, total, visits, key):
            return params - total / 4 + noise * visits * jax.random.normal(key, params.shape)

        def update(state, gradient):
            updates, optimizer = MOMENTUM.update(gradient, state["optimizer"])
            return {"params": state["params"] + updates, "optimizer": optimizer}

        params, total = cv.broadcast(state.params), cv.sequence_sum(rows)
        gradient = cv.mean(cv.map(pull, params, total, visits, cv.key(cv.CLIENTS)))
        metrics = {"train_loss": abs(gradient[0]), "visits": cv.sum(visits + 1)}
        return cv.map(update, state, gradient), visits + 1, metrics

    params = np.full(3, start, "float32")
    state = {"params": params, "optimizer": MOMENTUM.init(params)}
    clients = cv.data.iid(np.arange(rows, dtype="float32"), 5)
    algorithm = cv.Algorithm(one_round, state, client_state=0)
    return cv.Job(algorithm, clients, rounds, **{"cohort": 2, **options})


if __name__ == "__main__":
    folder, fault, number = sys.argv[1], sys.argv[2], int(sys.argv[3])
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
