"""The fault test across network namespaces, with delay, loss and a partition. Needs root on Linux.

The coordinator and each site get a namespace, joined to nothing but each other.
"""

import os
import subprocess
import sys
import tempfile
import time

from deployment import Deployment
from test_faults import SITES, restarting, run_with_faults

NETEM = "netem delay 40ms 15ms loss 3%"


def sh(command):
    subprocess.run(command.split(), check=True)


def outside():
    hub = f"covey{os.getpid()}"
    spaces = [hub, *(f"{hub}-{name}" for name in SITES)]
    try:
        for space in spaces:
            sh(f"ip netns add {space}")
        sh(f"ip -n {hub} link set lo up")
        sh(f"ip -n {hub} address add 10.9.0.1/32 dev lo")
        for number, name in enumerate(SITES, 1):
            sh(f"ip -n {hub} link add name {name} type veth peer name out netns {hub}-{name}")
            for space, device, host in ((hub, name, 1), (f"{hub}-{name}", "out", 2)):
                sh(f"ip -n {space} address add 10.9.{number}.{host}/24 dev {device}")
                sh(f"ip -n {space} link set dev {device} up")
                sh(f"tc -n {space} qdisc add dev {device} root {NETEM}")
            sh(f"ip -n {hub}-{name} route add 10.9.0.1 via 10.9.{number}.1")
        subprocess.run(["ip", "netns", "exec", hub, sys.executable, __file__, hub], check=True)
    finally:
        for space in spaces:
            subprocess.run(["ip", "netns", "delete", space])


def inside(hub):
    def partition(*names):
        def for_a_while():
            for setting in ("netem loss 100%", NETEM):
                for name in names:
                    sh(f"tc qdisc replace dev {name} root {setting}")
                    sh(f"tc -n {hub}-{name} qdisc replace dev out root {setting}")
                time.sleep(15 * (setting != NETEM))

        return for_a_while

    with tempfile.TemporaryDirectory() as root, Deployment(root, ["10.9.0.1"]) as federation:
        federation.start("coordinator", "--bind", "10.9.0.1")
        for name, rows in SITES.items():
            federation.add_site(name, rows)
            federation.wrappers[name] = ["ip", "netns", "exec", f"{hub}-{name}"]
            federation.start(name)
        server, start = (
            restarting(federation, "coordinator", "--bind", "10.9.0.1"),
            time.monotonic(),
        )
        north, south, east = (restarting(federation, name) for name in SITES)
        faults = [
            north,
            partition("south"),
            server,
            east,
            partition("north", "east"),
            south,
            server,
        ]
        history = run_with_faults(federation, faults, deadline=3)
    short = sum(record["clients"] < 3 for record in history)
    print(f"50 rounds in {time.monotonic() - start:.0f} s, {short} of them with two sites.")
    print("No committed round was lost, and no contribution counted twice.")


if __name__ == "__main__":
    inside(sys.argv[1]) if sys.argv[1:] else outside()
