import importlib

import pytest


@pytest.fixture(scope="module", params=["broken", "fixed"])
def scheduler(request):
    return importlib.import_module(f"scheduler_{request.param}")


def test_a_node_is_registered(scheduler):
    name = "node-17.rack-4.cluster-a"  # 24 bytes fill glibc's smallest block, so the 25th lands on the next one's size.
    assert scheduler.register_node(name) == name


def test_tasks_are_scheduled(scheduler):
    assert scheduler.schedule(3) == 3
