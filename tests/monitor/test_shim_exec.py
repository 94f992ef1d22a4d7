"""Executables that a test starts with an environment of its own, and whose standard error it throws away."""

PROJECT = """
    add_executable(probe probe.c)
    add_executable(starter starter.c)
    add_test(NAME declared COMMAND sh -c "env -i ./probe wrap 2>/dev/null")
"""
STARTER = """
    #include <spawn.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    #include <sys/wait.h>
    #include <unistd.h>
    extern char **environ;
    int main(int count, char **words) {
        char *own[] = {"OWN=1", NULL};
        if (!strcmp(words[1], "execle")) execle(words[2], words[2], "wrap", NULL, own);
        if (!strcmp(words[1], "execlp")) environ = NULL, execlp(words[2], words[2], "wrap", NULL);
        if (!strcmp(words[1], "spawn")) posix_spawn(NULL, words[2], NULL, NULL, (char *[]){"probe", "wrap", NULL}, own);
        char command[4096];
        snprintf(command, sizeof command, "'%s' wrap", words[2]);
        if (!strcmp(words[1], "system")) return clearenv(), system(command);
        if (!strcmp(words[1], "popen")) return pclose(popen(command, "r"));
        return wait(NULL) < 0;
    }
"""
TESTS = """
    import os, subprocess, sys, pytest
    def run(*words, **options): return subprocess.run(words, capture_output=True, check=True, **options).stdout
    def test_inherited(native): run(native.path("probe"), "wrap")
    def test_cleared(native): run(native.path("probe"), "wrap", env={})
    def test_options(native): run(native.path("probe"), "wrap", env={**os.environ, "UBSAN_OPTIONS": ""})
    def test_shell(native): run("sh", "-c", f"env -i {native.path('probe')} wrap")
    @pytest.mark.parametrize("way", ["execle", "execlp", "spawn", "system", "popen"])
    def test_native(native, way): run(native.path("starter"), way, native.path("probe"), env={})
    def test_python():
        code = 'import os; print(os.environ["PYTEST_SANITIZE"])'
        assert run("sh", "-c", f"{sys.prefix}/bin/python -Ic '{code}'", env={}) == b"asan,ubsan\\n"
    def test_nothing_shows(): assert run("/usr/bin/env", env={"OWN": "1"}) == b"OWN=1\\n"
"""


def test_a_report_is_found_and_the_program_sees_only_the_environment_that_it_was_given(sandbox):
    project = sandbox.project("environments", PROJECT, {"starter.c": STARTER, "test_it.py": TESTS})
    result = sandbox.pytest(project, "asan,ubsan")
    kinds = {name: result.kinds(f"::{name}") for name in result.outcomes}
    for name in ("test_python", "test_nothing_shows"):
        assert (kinds.pop(name), result.outcomes[name]) == ([], "passed"), result.output
    assert list(kinds.values()) == [["signed-integer-overflow"]] * 10, result.output
