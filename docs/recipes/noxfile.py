import nox


@nox.session
def sanitize(session):
    """nox -s sanitize -- PYTEST_ARGS"""
    session.install("pytest-sanitize")
    session.run("pytest-sanitize", "matrix", "asan,ubsan", "tsan", "--report=reports/all.html", "--", *session.posargs)
