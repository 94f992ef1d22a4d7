import shutil
import signal
import subprocess
from unittest import mock

from pytest_sanitize.system.processes import end_child, is_running, wait_for_exit


def test_a_tree_is_ended_and_the_status_of_its_root_is_kept():
    with subprocess.Popen(["sh", "-c", "sleep 300 & echo $!; wait"], stdout=subprocess.PIPE) as root:
        tree = {root.pid, int(root.stdout.readline())}
        assert wait_for_exit(tree, 0) == tree
        end_child(root.pid)
        assert wait_for_exit(tree, 0) == set()
    assert root.returncode == -signal.SIGKILL


def test_the_state_is_read_despite_an_odd_name_and_a_tests_mocks(tmp_path):
    with subprocess.Popen([shutil.copy("/bin/cat", tmp_path / "a) Z (b")], stdin=subprocess.PIPE) as process:
        with mock.patch("builtins.open", side_effect=AssertionError), mock.patch("io.open", side_effect=AssertionError):
            assert is_running(process.pid)
        process.stdin.close()
        assert wait_for_exit([process.pid], 60) == set()  # Although it was not reaped yet.
