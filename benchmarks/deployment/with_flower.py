"""Four Flower clients and a server over TLS. Run as `with_flower.py WAY FLOATS ROUNDS FOLDER`.

The way is `superlink`, which is how Flower is deployed, or `legacy`: its deprecated
`start_server`, which polls for nothing and starts no process. The folder has the certificates.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from processes import free_port, started
from sizes import shapes

HERE, BIN = Path(__file__).resolve().parent, Path(sys.executable).parent
way, floats, rounds, root = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4])
authority = root / "authority" / "certificate.pem"
certificate, key = root / "coordinator" / "certificate.pem", root / "coordinator" / "key.pem"
APP = f"""
[project]
name = "move"
version = "1.0.0"
dependencies = []
[tool.flwr.app]
publisher = "benchmark"
components = {{ serverapp = "flower_app:server", clientapp = "flower_app:client" }}
config = {{ floats = {floats}, rounds = {rounds} }}
"""


def superlink(stack):
    port, app = free_port(), root / "move"
    app.mkdir()
    for name in ("flower_app.py", "sizes.py"):
        shutil.copy(HERE / name, app)
    (app / "pyproject.toml").write_text(APP)
    (root / "config.toml").write_text(
        f'[superlink]\ndefault = "here"\n'
        f'here = {{ address = "127.0.0.1:{port}", root-certificates = "{authority}" }}\n'
    )
    os.environ["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    os.environ |= {"FLWR_HOME": str(root), "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.1"}
    tls = "--ssl-ca-certfile", authority, "--ssl-certfile", certificate, "--ssl-keyfile", key
    link = "flower-superlink", *tls, "--port", port, "--disable-runtime-dependency-installation"
    stack.enter_context(started(root / "log", *link))
    time.sleep(10)
    for _ in range(4):
        node = "flower-supernode", "--root-certificates", authority, "--port", free_port()
        stack.enter_context(started(root / "log", *node, "--superlink", f"127.0.0.1:{port}"))
    subprocess.run(["flwr", "run", app, "--stream"], check=True)


def legacy(stack):
    from flwr.common import ndarrays_to_parameters
    from flwr.server import ServerConfig, start_server
    from flwr.server.strategy import FedAvg

    address, ends = f"127.0.0.1:{free_port()}", []
    for _ in range(4):
        client = sys.executable, __file__, "client", *sys.argv[2:], address
        stack.enter_context(started(root / "log", *client))

    def evaluate(number, arrays, config):
        assert arrays[0][0] == number
        ends.append(time.perf_counter())

    first = ndarrays_to_parameters([np.zeros(shape, "float32") for shape in shapes(floats)])
    strategy = FedAvg(
        fraction_evaluate=0.0,
        min_fit_clients=4,
        min_available_clients=4,
        initial_parameters=first,
        evaluate_fn=evaluate,
    )
    files = tuple(path.read_bytes() for path in (authority, certificate, key))
    config = ServerConfig(rounds)
    start_server(server_address=address, config=config, strategy=strategy, certificates=files)
    print("RESULT", np.median(np.diff(ends[1:])))


def client(stack):
    from flwr.client import NumPyClient, start_client

    class Mover(NumPyClient):
        def fit(self, parameters, config):
            return [array + 1 for array in parameters], 10, {}

    time.sleep(5)  # for the server to listen
    trust = authority.read_bytes()
    start_client(server_address=sys.argv[5], client=Mover().to_client(), root_certificates=trust)


with contextlib.ExitStack() as stack:
    {"superlink": superlink, "legacy": legacy, "client": client}[way](stack)
