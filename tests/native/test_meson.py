import pytest


@pytest.fixture(scope="module")
def project(sandbox):
    return sandbox.copy("meson_tests")


@pytest.mark.parametrize(("tool", "kind"), [("asan", "heap-buffer-overflow"), ("valgrind", "invalid-write")])
def test_mesons_rules_hold_and_a_finding_fails_a_test_that_should_fail(sandbox, project, tool, kind):
    result = sandbox.pytest(project, tool)
    assert result.outcomes == {
        "passes": "passed",
        "fails": "failed",
        "skips": "skipped",
        "fails_as_declared": "passed",
        "aborts_as_declared": "passed",
        "overflows_though_declared_to_fail": "failed",
        "sees_its_environment": "passed",
        "runs_in_its_directory": "passed",
        "tap_passes": "passed",
        "tap_fails": "failed",
    }, result.output
    assert result.kinds("meson.build::overflows_though_declared_to_fail") == [kind]
    assert "not ok 2 - rounding" in result.test("tap_fails")["message"]


def test_debug_stops_at_valgrinds_finding(sandbox, project):
    test = "meson.build::overflows_though_declared_to_fail"
    shown = sandbox.command(project, "debug", "--sanitize=valgrind", test, "--batch")
    assert "Invalid write of size 1" in shown.output
    assert "--- Arguments\nsize = 8" in shown.output


def test_debug_says_when_there_is_nothing_to_stop_at(sandbox, project):
    shown = sandbox.command(project, "debug", "--sanitize=asan", "meson.build::passes", "--batch")
    assert (shown.status, "no finding to stop at" in shown.output) == (0, True), shown.output


def test_a_test_belongs_to_the_directory_that_declares_it(sandbox, project):
    (project / "inner").mkdir()
    (project / "inner" / "meson.build").write_text("test('inner', probe, args: ['exit', '0'])\n")
    with (project / "meson.build").open("a") as recipe:
        recipe.write("subdir('inner')\n")
    assert sandbox.collected(project, "asan", "inner") == ["inner/meson.build::inner"]
