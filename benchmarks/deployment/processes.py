"""Child processes that end with the benchmark."""

import contextlib
import os
import signal
import socket
import subprocess


@contextlib.contextmanager
def started(log, *command, **options):
    with open(log, "ab") as file:
        process = subprocess.Popen(
            list(map(str, command)), stdout=file, stderr=file, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
