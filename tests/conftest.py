import os
import subprocess
import sys
import textwrap
from pathlib import Path

import hypothesis
import machine
import pytest

from offload.device import reclaimer
from offload.device.cache import CACHE
from offload.hostcopy.tuning import HOST_TUNING
from offload_plugins.nvptx import freeing, routes
from offload_plugins.nvptx.tuning import TUNING

pytest_plugins = ["libraries"]

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("quick", derandomize=True, max_examples=60, **_COMMON)
hypothesis.settings.register_profile("thorough", derandomize=False, max_examples=3000, **_COMMON)
hypothesis.settings.load_profile("quick")


def pytest_report_header():
    return "GPUs: " + ("the fake driver's" if machine.FAKE else "real")


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    # In the middle of a test, freeing memory or loading modules could hold up launches behind a gate.
    if CACHE.surplus.length or CACHE.unsettled.length:
        reclaimer.reclaim(True)
    if 0 < freeing.FENCE.stocks[0].count < freeing.FULL_STOCK - 8:
        freeing.fill_stock(0)
    yield
    assert not machine.FAKE or machine.FAKE.pending_work() == 0


@pytest.fixture(params=routes.BY_NAME)
def route(request):
    with machine.overridden(TUNING, preferred_route=routes.BY_NAME[request.param]):
        yield request.param


@pytest.fixture
def tiny_thresholds():
    """Small blocks then take the paths of large ones: many chunks, threads, tiles and streaming stores."""
    gpu = {
        "smallest_chunk": 700,
        "call_cost": 256,
        "listed_row_cost": 64,
        "row_cost": 12,
        "narrowest_engine_row": 8,
        "first_list_rows": 4,
        "scratch_bytes": 4096,
        "least_for_scratch": 700,
        "strand_bytes": 100,
        "small_bytes": 64,
        "wasteful_bytes": 64,
        "many_pages": 5,
        "pages_per_launch": 6,
        "tiny_page_bytes": 30,
        "many_scattered_pages": 2,
        "tile_bytes": 0,
        "many_threads": 2,
        "narrow_rows": 20,
        "narrow_download_rows": 20,
        "streamed_download": 1000,
        "busy_threads": 8,
        "skewed_width": 24,
        "trickle_bytes": 300,
        "upload_in_flight": 300,
        "download_in_flight": 200,
    }
    with (
        machine.overridden(TUNING, **gpu, small_flat_bytes=0),
        machine.overridden(
            HOST_TUNING,
            work_per_thread=256,
            cached_work=0,
            small_bytes=0,
            streaming_bytes=0,
            gathered_piece=4096,
            smallest_transposed_piece=0,
        ),
    ):
        yield


@pytest.fixture
def run_python():
    """Run a script in a new process, free of this one's settings, and return its output."""

    def run(script, *arguments, launcher=(), **variables):
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("OFFLOAD_", "OMP_"))
        }
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        command = [
            *launcher,
            sys.executable,
            *(["-c", textwrap.dedent(script)] if script else []),
            *arguments,
        ]
        environment = inherited | {"PYTHONPATH": path} | variables
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return run
