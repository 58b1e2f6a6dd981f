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

# Most of the suite's time is spent compiling tiny programs, so the results are kept for this
# process and its children, which include the workers of xdist.
CACHE = tempfile.TemporaryDirectory()
if "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = CACHE.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # many tests start covey anew

# `make test` compiles these as a user's run would, and has XLA hurry with all others.
NUMERICAL = {
    *("aggregators", "algorithms", "analytics", "codecs", "constants", "cpu_forms", "evaluation"),
    *("fedavg", "frameworks", "mindspore", "native", "numbers", "optimizers", "privacy", "secure"),
    *("gpu", "side_by_side", "simulator", "torch", "torch_operators", "torch_training"),
    *("padding", "private_steps", "recipes", "shared_products", "torch_graphs", "torch_loop"),
}
SHARED = Path(__file__).resolve().parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("all"):
        slow = [item for item in items if item.get_closest_marker("slow")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]


def pytest_itemcollected(item):
    if item.path.stem.removeprefix("test_") in NUMERICAL:
        item.add_marker("numerical")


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


@pytest.fixture
def converting(monkeypatch):
    """Has a module converted wherever that is proved equal, though the run is too short to pay."""
    monkeypatch.setattr("covey.models.pytorch.costs.Cost.pays", lambda *_: True)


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
