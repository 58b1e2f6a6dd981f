import gc
import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import covey as cv

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Most of the suite's time is spent compiling tiny programs, so XLA is told to hurry and to keep its
# results for this process and its children. `XLA_FLAGS= make test` tests the optimised code.
CACHE = tempfile.TemporaryDirectory()
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
)
os.environ["JAX_COMPILATION_CACHE_DIR"] = CACHE.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # many tests start covey anew

SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    def is_slow(item):
        mark, case = item.get_closest_marker("slow"), getattr(item, "callspec", None)
        return mark and not (case and case.id in mark.kwargs.get("but", ()))

    if not config.getoption("all"):
        config.hook.pytest_deselected(items=list(filter(is_slow, items)))
        items[:] = [item for item in items if not is_slow(item)]


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def few_contexts():
    """Each new MLIR context takes time in proportion to those alive, and JAX's caches keep them."""
    import jax  # only now, since it reads the settings above
    from jax.interpreters import mlir

    yield
    if mlir.ir.Context._get_live_count() > 200:
        jax.clear_caches()
        gc.collect()


def pytest_unconfigure():
    CACHE.cleanup()


@pytest.fixture(scope="session")
def shared():
    """The folder of outside data."""
    if not SHARED.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{SHARED} is absent")
    return SHARED


@pytest.fixture(scope="session")
def vectors(shared):
    """Reads a file of expected values that other systems produced."""
    return lambda name: json.loads((shared / "vectors" / name).read_text(encoding="utf-8"))


@pytest.fixture(params=["simulator", "interpreter"])
def program(request):
    """Like cv.federated, but for the engine under test."""
    eager = request.param == "interpreter"
    return lambda *types: lambda function: cv.federated(*types)(function).using(eager=eager)
