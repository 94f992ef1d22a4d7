"""Tells a new interpreter which part it has in the run: controller, or spawned worker."""

from pathlib import Path

from pytest_sanitize.frozen import frozen
from pytest_sanitize.monitor import startup
from pytest_sanitize.run.shared.plan import Plan

# With -c, the current directory must not shadow what we import before `sys.path` is the launcher's.
ENTRY = (
    "import sys; sys.path.remove('') if '' in sys.path else 0; "
    "from pytest_sanitize.monitor import startup; startup.begin_imports(sys.argv[1]); "
    "from pytest_sanitize.run.main import main; main()"
)
CONTROLLER, UNDER_TOOL, PLAIN = "controller", "worker", "plain-worker"


@frozen
class Role:
    """The part of this process. A worker also gets the paths of its `WorkerFiles`, and a template its requests."""

    plan: Plan
    name: str
    paths: tuple[Path, ...] = ()


_unclaimed: list[Role] = []
if startup.directory and startup.is_xdist_worker():
    _unclaimed.append(Role(Plan.load(Path(startup.directory)), CONTROLLER))


def command(plan: Plan, role: str, *paths: Path) -> list[str]:
    return [*plan.interpreter, "-c", ENTRY, str(plan.directory), role, *map(str, paths)]


def assign(role: Role) -> None:
    _unclaimed.append(role)


def claim() -> Role | None:
    """Only the first pytest in this process has it, and not one that a test starts."""
    return _unclaimed.pop() if _unclaimed else None
