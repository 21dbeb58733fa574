import ast
import subprocess
import sys

import hydra_optim
from tests.helpers import ROOT

ORDER = ["config", "selection", "planning", "kernels", "optimizers", "schedules"]
ORDER += ["tuning", "integrations", "training"]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    packages = {path.parent.name for path in (ROOT / "hydra_optim").glob("*/__init__.py")}
    assert packages - {"conf"} <= set(ORDER)
    for rank, package in enumerate(ORDER):
        later = tuple(f"hydra_optim.{name}." for name in ORDER[rank + 1 :])
        for path in (ROOT / "hydra_optim" / package).rglob("*.py"):
            assert not [name for name in imported_by(path) if f"{name}.".startswith(later)], path


def test_composing_does_not_import_torch():
    code = "import sys, hydra_optim; hydra_optim.compose(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_the_public_names_are_kept():
    released = """
        ConfigError GradClip Lookahead LookaheadConfig OptimConfig OptimWarning Plan Rule Schedule
        Selector Stage build_optimizer build_scheduler compose freeze resolve
    """.split()  # noqa: SIM905
    assert set(released) <= set(hydra_optim.__all__)
    assert all(callable(getattr(hydra_optim, name)) for name in hydra_optim.__all__)
