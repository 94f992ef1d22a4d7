import importlib

import pytest


@pytest.mark.parametrize("form", ["broken", "fixed"])
def test_failed_write_is_described(form):
    client = importlib.import_module(f"client_{form}")
    assert client.send_heartbeat() == b"IOError: Broken pipe"
