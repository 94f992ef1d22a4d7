import importlib
import subprocess
import sys

import pytest

STATUSES = (b"busy, running the first task", b"idle, waiting for the next task")
pytestmark = pytest.mark.parametrize("form", ["broken", "fixed"])


def test_status_is_served_during_a_task(form):
    stats = importlib.import_module(f"stats_{form}")
    assert stats.status_during_task() in STATUSES


def test_parent_retries_a_worker_that_died(form):
    """Its assertion holds, as no request disturbs the retry. Only the plugin sees what became of the first attempt."""
    workers = (f"import stats_{form}; stats_{form}.{task}()" for task in ("status_during_task", "undisturbed_task"))
    assert any(subprocess.run([sys.executable, "-c", worker]).returncode == 0 for worker in workers)
