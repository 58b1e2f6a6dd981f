"""One workload in Flower's simulator. It starts Ray, so run.py takes its network away."""

import os
import time

from flower_client import app as client_app
from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch_models import build
from workloads import WORKLOADS, arguments, report


def main():
    args = arguments()
    workload = WORKLOADS[args.workload]
    start = time.perf_counter()
    server_app = ServerApp()

    @server_app.main()
    def serve(grid, context):
        ends = []
        result = FedAvg(
            fraction_evaluate=0.0,
            min_train_nodes=workload.clients,
            min_available_nodes=workload.clients,
        ).start(
            grid,
            ArrayRecord(build(workload.model).state_dict()),
            num_rounds=args.rounds,
            train_config=ConfigRecord({"workload": args.workload, "threads": args.threads}),
            evaluate_fn=lambda number, arrays: ends.append(time.perf_counter()),
        )
        if len(result.train_metrics_clientapp) == args.rounds:  # Flower goes on after failures
            report(start, ends[1:])  # it also evaluates before the first round

    run_simulation(
        server_app,
        client_app,
        num_supernodes=workload.clients,
        backend_config={
            "client_resources": {"num_cpus": args.threads, "num_gpus": 0.0},
            "init_args": {"num_cpus": os.cpu_count(), "include_dashboard": False},
        },
    )


if __name__ == "__main__":
    main()
