import os

import nox


@nox.session
def sanitize(session):
    """SANITIZE_PLUGIN=git+URL nox -s sanitize -- PYTEST_ARGS"""
    session.install(os.environ["SANITIZE_PLUGIN"])
    session.run("pytest-sanitize", "matrix", "asan,ubsan", "tsan", "--report=reports/all.html", "--", *session.posargs)
