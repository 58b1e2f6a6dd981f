import json
import os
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

SHARED = Path(__file__).resolve().parents[2] / "shared"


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
