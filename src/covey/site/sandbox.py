"""The engine's sandbox on Linux. Landlock limits its files, and seccomp its system calls.

`python -m covey.site.sandbox ACCESS MODULE` enters it, and then runs the module. That is a process
of its own, since Landlock binds only the thread that asks, and NumPy starts others on import.
"""

import errno
import functools
import json
import os
import socket
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TypedDict

# Programs and libraries, and what those read to learn of the machine.
_SYSTEM = (
    "/usr /lib /lib64 /bin /sbin /sys /dev/urandom /dev/random /etc/ld.so.cache /etc/localtime "
    "/etc/passwd /etc/os-release /etc/alternatives /proc/cpuinfo /proc/meminfo /proc/stat "
    "/proc/loadavg /proc/sys /proc/driver /proc/devices /proc/modules"
)
_DEVICES = "null", "zero", "nvidia*"
# Calls that reach the network or another process, or that change a file behind Landlock's back.
_REFUSED = (
    "socket connect bind io_uring_setup ptrace process_vm_readv process_vm_writev pidfd_getfd "
    "keyctl add_key request_key bpf perf_event_open userfaultfd unshare setns mount "
    "open_by_handle_at shmat msgsnd msgrcv mq_open truncate chown lchown fchown fchownat "
    "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr "
    "utime utimes futimesat utimensat"
)
# These seem to succeed, since writing a file often includes them.
_IGNORED = "chmod fchmod fchmodat"
# fchmodat2, setxattrat and removexattrat, which libseccomp 2.5 knows only by number.
_NEWER = 452, 463, 466
_INSIDE = "COVEY_SANDBOX"
# Hugging Face's libraries would try the network, and fail on reading the user's token.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_TOKEN_PATH": os.devnull}
_SIGNALS_FROM = 6  # the version of Landlock that keeps signals inside


class Access(TypedDict):
    """What a sandboxed process may read and run, only list, and also write."""

    reads: list[str]
    lists: list[str]
    writes: list[str]


@functools.cache
def unavailable() -> str | None:
    """Why this machine has no sandbox, if it has none."""
    if sys.platform != "linux":
        return "it needs Linux"
    try:
        import py_landlock
        import pyseccomp  # noqa: F401
    except RuntimeError:
        return "libseccomp is not installed"
    try:
        py_landlock.get_abi_version()
    except py_landlock.LandlockError:
        return "the kernel has no Landlock, which needs Linux 5.13 and must be enabled"
    return None


def is_inside() -> bool:
    return _INSIDE in os.environ


def in_words(is_wanted: bool) -> str:
    if why := "`engine.sandbox` is false" if not is_wanted else unavailable():
        return (
            f"Jobs run in no sandbox, since {why}. A flaw in what reads or runs a job could give "
            "its author the site's key, its data and its network."
        )
    from py_landlock import get_abi_version

    signals = " This kernel lets it signal the user's other processes."
    return (
        "Jobs run in a sandbox, which has no network and cannot reach the site's key or records."
        + signals * (get_abi_version() < _SIGNALS_FROM)
    )


def access_to(reads: Iterable[Path], writes: Iterable[Path], barred: Collection[Path]) -> Access:
    """Python, the system's libraries and `reads`, but for whatever in them is `barred`.

    Landlock only allows whole folders, so one that holds a barred path is allowed entry by entry.
    """
    barred = {path.resolve() for path in barred}
    above = {parent for path in barred for parent in path.parents}
    access = Access(reads=[], lists=[], writes=[str(path) for path in writes])
    left = [*_python(), *map(Path, _SYSTEM.split()), *reads]
    while left:
        if (path := left.pop().resolve()) in barred or not path.exists():
            continue
        if path not in above:
            access["reads"].append(str(path))
        elif str(path) not in access["lists"]:
            access["lists"].append(str(path))
            left += [entry for entry in path.iterdir() if not entry.is_symlink()]
    access["writes"] += [str(path) for name in _DEVICES for path in Path("/dev").glob(name)]
    return access


def _python() -> Iterator[Path]:
    """The interpreter and its packages. The current folder is none, since the engine has -P."""
    yield from (Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[1])
    yield from map(Path, sys.path[not sys.flags.safe_path :])


def command(access: Access, module: str) -> list[str]:
    return [sys.executable, "-P", "-m", __name__, json.dumps(access), module]


def enter(access: Access) -> None:
    """Confine this thread, and all that it starts, for good."""
    import pyseccomp
    from py_landlock import AccessFs, Landlock

    reading = AccessFs.READ_FILE | AccessFs.EXECUTE
    writing = AccessFs.READ_FILE | AccessFs.WRITE_FILE | AccessFs.TRUNCATE | AccessFs.IOCTL_DEV
    # No symbolic link may be made, since the site's own process would follow it.
    making = AccessFs.MAKE_REG | AccessFs.MAKE_DIR | AccessFs.REMOVE_FILE | AccessFs.REMOVE_DIR
    # Landlock would lose the process's own folder, if the kernel were free to make it anew.
    os.set_inheritable(os.open("/proc/self", os.O_PATH), True)
    rights = [
        ([*access["reads"], "/proc/self"], reading, AccessFs.READ_DIR),
        (access["lists"], AccessFs(0), AccessFs.READ_DIR),
        (access["writes"], writing, AccessFs.READ_DIR | making | AccessFs.REFER),
    ]
    files = Landlock(strict=False)  # so that an older kernel enforces what it knows
    for paths, of_files, of_folders in rights:
        for path in filter(os.path.exists, paths):
            files.add_path_rule(path, access=of_files | (of_folders if os.path.isdir(path) else 0))
    files.apply()
    calls, refusal = pyseccomp.SyscallFilter(pyseccomp.ALLOW), pyseccomp.ERRNO(errno.EACCES)
    for name in _REFUSED.split():
        calls.add_rule(refusal, name)
    for name in _IGNORED.split():
        calls.add_rule(pyseccomp.ERRNO(0), name)
    for number in _NEWER:
        calls.add_rule(pyseccomp.ERRNO(errno.ENOSYS), number)
    for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # a pair of which can send to any address
        calls.add_rule(refusal, "socketpair", pyseccomp.Arg(1, pyseccomp.MASKED_EQ, 0xF, kind))
    calls.load()


if __name__ == "__main__":
    enter(json.loads(sys.argv[1]))
    os.environ.update(_OFFLINE | {_INSIDE: "1"})
    os.execv(sys.executable, [sys.executable, "-P", "-m", sys.argv[2]])
