import socket
import subprocess

import pytest


@pytest.fixture(scope="module")
def port():
    """One port for every run, as a configuration file would fix it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.mark.parametrize("form", ["broken", "fixed"])
def test_a_training_run_ends(native, port, form):
    """Left to itself the broken run would pass, and the fixed one after it would find the port taken."""
    trainer = subprocess.run([native.path(f"trainer_{form}"), str(port)], capture_output=True, text=True)
    assert (trainer.stdout, trainer.stderr) == ("trained\n", "")
