"""Python code that a site's owner installs, and jobs that call it."""

import os
import signal
import time

import numpy as np

import covey as cv

PLAIN, SLEEP, RAISE_AT_TWO, RAISE, STUBBORN, HOG, CRASH, NAN = range(8)


@cv.python("int32", "float32", "float32", returns="float32")
def act(mode, seconds, total):
    """Gives the total of the site's rows, unless `mode` has it misbehave."""
    print("this must not reach the pipe")
    if mode == RAISE or (mode, total) == (RAISE_AT_TWO, 2):
        raise KeyError("age")
    if mode == STUBBORN:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    if mode == CRASH:
        os.kill(os.getpid(), signal.SIGKILL)
    hoard = [np.ones(10**8, "uint8") for _ in range(10 * (mode == HOG))]
    time.sleep(float(seconds))
    return np.nan if mode == NAN else total + 0 * len(hoard)


@cv.python("float32*", returns="int32[?]")
def as_keys(rows):
    return np.array(rows, "int32")


def acting(clients, mode=PLAIN, seconds=0.0, rounds=1):
    def one_round(state, rows):
        sent = cv.broadcast(state)
        return state, {"mean": cv.mean(cv.map(act, sent[0], sent[1], cv.sequence_sum(rows)))}

    return cv.Job(cv.Algorithm(one_round, (mode, float(seconds))), clients, rounds)


def counting(clients, rounds, **options):
    """A site's rows add up to its number. It counts its rounds, and so does the server.

    `own` is each site's own count, and `spread` takes a second exchange.
    """

    def one_round(seen, count, rows):
        slot = cv.map(
            lambda total: (np.arange(1, 4) == total).astype("int32"), cv.sequence_sum(rows)
        )
        middle = cv.broadcast(cv.mean(cv.map(lambda n: n.astype("float32"), count)))
        last = cv.map(
            lambda s, n, m: {
                "slot": s * (m >= 0),
                "own": s * (n + 1) * (m >= 0),
                "spread": abs(n - m),
            },
            slot,
            count,
            middle,
        )
        totals = cv.sum(last)
        seen = seen + totals["slot"]
        return seen, count + 1, {"seen": seen, "own": totals["own"], "spread": totals["spread"]}

    algorithm = cv.Algorithm(one_round, np.zeros(3, "int32"), client_state=0)
    return cv.Job(algorithm, clients, rounds, **options)


def assert_counted_once(history):
    """A site's count is the server's count of it, and grows by one when it takes part."""
    before = np.zeros(3, int)
    for number, record in enumerate(history, 1):
        seen, own = np.array(record["seen"]), np.array(record["own"])
        took_part = own > 0
        assert (record["round"], record["clients"]) == (number, took_part.sum())
        assert list(seen) == list(before + took_part)
        assert list(own[took_part]) == list(seen[took_part])
        before = seen
