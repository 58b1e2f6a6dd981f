"""Sharing PyTorch's generator and its cores between threads. This does not import PyTorch."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from covey.backends.jax import callbacks

GENERATOR_LOCK = threading.RLock()  # held by whoever seeds a generator that all threads share


def usual_threads() -> int:
    """PyTorch's thread count as the user set it, whatever this thread's share is."""
    with ThreadPoolExecutor(1) as fresh:
        return int(fresh.submit(sys.modules["torch"].get_num_threads).result())


def share_cores(usual: int) -> None:
    """Gives this thread its share of PyTorch's `usual` thread count, which new threads keep."""
    torch = sys.modules["torch"]
    if torch.get_num_threads() != (count := callbacks.cores_each(usual)):
        torch.set_num_threads(count)
        undo = threading.Thread(target=torch.set_num_threads, args=[usual])
        undo.start()
        undo.join()
