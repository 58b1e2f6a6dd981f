"""Following a page of the manual as its reader would."""

import os
import re
import signal
import subprocess
from collections import defaultdict
from contextlib import suppress

from deployment import free_port
from helpers import ROOT


def blocks_of(page, pauses):
    """A page's code by language. Each of `pauses` follows the block that has its key."""
    blocks = defaultdict(str)
    for kind, text in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S):
        blocks[kind] += text + "".join(pause for key, pause in pauses.items() if key in text)
    return dict(blocks)


def type_in(script, folder, programs, seconds=600):
    """Runs shell commands in `folder`, with the `covey` and `python` that are in `programs`."""
    script = script.replace("create fed", f"create fed --port {free_port()}")
    with subprocess.Popen(
        ["bash", "-ec", f"{script}\nwait"],
        cwd=folder,
        env=os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"},
        start_new_session=True,
    ) as shell:
        try:
            assert shell.wait(seconds) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
