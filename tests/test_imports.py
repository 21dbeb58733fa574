import graphlib
import itertools
import re
import subprocess
import sys

import pytest

import hydra_optim
from tests.helpers import ROOT
from tests.source_files import PACKAGE, files_in, imported_by

# A subfolder imports only from those before it. The files beside the subfolders come after them.
ORDERS = {
    "hydra_optim": [
        *("config", "selection", "planning", "kernels", "optimizers", "schedules"),
        *("tuning", "integrations", "training"),
    ],
    "hydra_optim/selection": ["model", "flow", "roles", "depth"],
}
FOLDERS = sorted({path.parent.relative_to(ROOT).as_posix() for path in files_in(PACKAGE)})


def imports_between_children(folder, root=ROOT):
    """For each file or subfolder in `folder`: the others that it imports, and a file that does."""
    prefix = folder.replace("/", ".") + "."
    files = {
        path: path.relative_to(root / folder).parts[0].removesuffix(".py")
        for path in files_in(root / folder)
    }
    graph = {child: {} for child in files.values()}
    for path, child in files.items():
        for name in imported_by(path):
            if f"{name}.".startswith(prefix):
                first = f"{name}.".removeprefix(prefix).partition(".")[0]
                other = first if first in graph else "__init__"
                if other != child:
                    graph[child][other] = f"{path.relative_to(root).as_posix()} imports {name}"
    return graph


def cycle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        ring = error.args[1]
        return [graph[importer][imported] for imported, importer in itertools.pairwise(ring)]
    return []


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_make_no_cycle(folder):
    graph = imports_between_children(folder)
    if folder == "hydra_optim":  # the one exception: `Plan.diff` runs a scheduler, by its name
        assert graph["planning"].pop("__init__").startswith("hydra_optim/planning/diff/replay.py")
    cycle = cycle_in(graph)
    assert not cycle, "\n".join(cycle)


def test_optimizers_import_in_the_order_that_the_manual_gives():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    table = page.partition("| `optimizers/` | job |")[2].partition("\n\n")[0]
    cells = (row.split("|")[1] for row in table.splitlines()[2:])
    order = [name for cell in cells for name in re.findall(r"`(\w+)", cell)]
    graph = imports_between_children("hydra_optim/optimizers")
    assert sorted([*order, "__init__"]) == sorted(graph)
    for rank, child in enumerate(order):
        assert [where for other, where in graph[child].items() if other not in order[:rank]] == []


@pytest.mark.parametrize(("folder", "order"), ORDERS.items(), ids=ORDERS)
def test_subfolders_import_in_their_order(folder, order):
    graph = imports_between_children(folder)
    assert {child for child in graph if (ROOT / folder / child).is_dir()} == set(order)
    for rank, child in enumerate(order):
        # What `__init__` closes is a cycle.
        allowed = {*order[:rank], "private_api", "old_pickles", "__init__"}
        assert [where for other, where in graph[child].items() if other not in allowed] == []


@pytest.mark.parametrize("opening", ["def late():", "if TYPE_CHECKING:"])
def test_a_cycle_through_a_subfolder_is_found(opening, tmp_path):
    (tmp_path / "app/inner").mkdir(parents=True)
    (tmp_path / "app/beside.py").write_text("from app.inner.first import name")
    (tmp_path / "app/inner/first.py").write_text("name = 1")
    (tmp_path / "app/inner/second.py").write_text(f"{opening}\n    from app import beside")
    assert sorted(cycle_in(imports_between_children("app", tmp_path))) == [
        "app/beside.py imports app.inner.first.name",
        "app/inner/second.py imports app.beside",
    ]


def test_private_api_does_not_import_torch():
    code = "import sys, hydra_optim.private_api; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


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
