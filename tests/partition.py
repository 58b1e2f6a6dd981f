"""The fault test across network namespaces, with delay, loss and a partition. Needs root on Linux.

The coordinator and each site get a namespace, joined to nothing but each other. This process
carries the IP packets between them, so the kernel needs TUN devices and no netem.
"""

import asyncio
import contextlib
import fcntl
import os
import random
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter

from deployment import Deployment
from test_faults import SITES, restarting, run_with_faults

DELAY, JITTER, LOSS, PARTITION = 0.04, 0.015, 0.03, 15
HOST = "10.9.0.1"


def sh(command):
    subprocess.run(command.split(), check=True)


def tun(name):
    set_interface, bare_ip_packets = 0x400454CA, 0x1001  # TUNSETIFF, and IFF_TUN | IFF_NO_PI
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, set_interface, struct.pack("16sH22x", name.encode(), bare_ip_packets))
    return device


class Network:
    def __init__(self, hub):
        self.cut, self.packets, self._rng = (), Counter(), random.Random(0)
        self._loop = asyncio.new_event_loop()
        sh("ip link set lo up")
        sh(f"ip address add {HOST}/32 dev lo")
        for number, name in enumerate(SITES, 1):
            near, far, space = tun(name), tun("out"), f"{hub}-{name}"
            sh(f"ip link set dev out netns {space}")
            for where, device, host in ((hub, name, 1), (space, "out", 2)):
                sh(f"ip -n {where} address add 10.9.{number}.{host}/24 dev {device}")
                sh(f"ip -n {where} link set dev {device} up")
            sh(f"ip -n {space} route add {HOST} dev out")
            self._loop.add_reader(near, self._carry, name, near, far)
            self._loop.add_reader(far, self._carry, name, far, near)
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def _carry(self, site, source, target):
        packet = os.read(source, 2**16)
        fate = "cut" if site in self.cut else "lost" if self._rng.random() < LOSS else "delayed"
        self.packets[fate] += 1
        if fate == "delayed":
            delay = DELAY + self._rng.uniform(-JITTER, JITTER)
            self._loop.call_later(delay, os.write, target, packet)

    def partition(self, *names):
        def for_a_while():
            self.cut = names
            time.sleep(PARTITION)
            self.cut = ()

        return for_a_while


def outside():
    hub = f"covey{os.getpid()}"
    with contextlib.ExitStack() as stack:
        for space in (hub, *(f"{hub}-{name}" for name in SITES)):
            sh(f"ip netns add {space}")
            stack.callback(sh, f"ip netns delete {space}")
        subprocess.run(["ip", "netns", "exec", hub, sys.executable, __file__, hub], check=True)


def inside(hub):
    network, start = Network(hub), time.monotonic()
    with tempfile.TemporaryDirectory() as root, Deployment(root, [HOST]) as federation:
        federation.start("coordinator", "--bind", HOST)
        for name, rows in SITES.items():
            federation.add_site(name, rows)
            federation.wrappers[name] = ["ip", "netns", "exec", f"{hub}-{name}"]
            federation.start(name)
        server = restarting(federation, "coordinator", "--bind", HOST)
        north, south, east = (restarting(federation, name) for name in SITES)
        one, two = network.partition("south"), network.partition("north", "east")
        faults = [north, one, server, east, two, south, server]
        history = run_with_faults(federation, faults, deadline=3)
    short = sum(record["clients"] < 3 for record in history)
    print(f"50 rounds in {time.monotonic() - start:.0f} s, {short} of them with two sites.")
    print("Packets:", dict(network.packets))
    print("No committed round was lost, and no contribution counted twice.")


if __name__ == "__main__":
    inside(sys.argv[1]) if sys.argv[1:] else outside()
