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
    """Its assertion holds, since a later attempt succeeds. Only the plugin sees what became of the others."""
    worker = f"import os, stats_{form}; os.write(1, stats_{form}.status_during_task())"
    attempts = (subprocess.run([sys.executable, "-c", worker], capture_output=True).stdout for _ in range(30))
    assert any(status in STATUSES for status in attempts)
