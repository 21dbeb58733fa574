"""The package's source, for the tests that read it."""

import ast
import functools

from tests.helpers import ROOT

PACKAGE = ROOT / "hydra_optim"


def files_in(folder):
    """The presets are linked into the package, and hold no code."""
    return sorted(path for path in folder.rglob("*.py") if PACKAGE / "conf" not in path.parents)


@functools.cache
def parsed(path):
    return ast.parse(path.read_text(encoding="utf-8"))


def imported_by(path):
    """Dotted names, from anywhere in the file: functions and `if TYPE_CHECKING` too."""
    for node in ast.walk(parsed(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
