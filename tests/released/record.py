"""Records the archives of a release, with a clean checkout of it first on the path:

    cd RELEASE
    PYTHONPATH=$PWD:THIS_CHECKOUT python -m tests.released.record FORMAT KIND

Format 1 is commit 7b962e9, and format 1.1 is 7e862c2 with its C kernels built. Users have such
files, so an archive is never recorded again. `runs.py` recorded format_1.zip.
"""

import argparse
import contextlib
import sys
import tempfile
import zipfile
from pathlib import Path

import hydra_optim
from tests.released import folder_runs, muon_runs, normed_runs, optimizer_runs

HERE = Path(__file__).resolve().parent
RELEASE = Path(hydra_optim.__file__).resolve().parents[1]
_TEXT_WITH_PATHS = (".csv", ".json", ".log", ".yaml")


def _record(version, kind):
    if kind == "states":
        optimizer_runs.record_states()
    elif kind == "pickles":
        optimizer_runs.record_pickles(version)
    elif kind == "muon":
        muon_runs.record_thin_matrices()
    elif kind == "norms":
        normed_runs.record_norms()
    elif kind == "folders":
        folder_runs.record_folders()
    else:
        from tests.released import adapter_runs  # the first release has no adapters

        adapter_runs.record_adapters()


def _refuse_mixed_imports():
    """An editable install of another checkout supplies the modules that the release lacks."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if name.startswith("hydra_optim.") else None
        if file and not Path(file).resolve().is_relative_to(RELEASE):
            sys.exit(f"{name} came from {file}, which is not in {RELEASE}.")


def _pack(folder, archive):
    """Leaves out plots, which nothing reads, and this machine's paths."""
    places = {folder: "/recorded", RELEASE: "/release", HERE.parents[1]: "/checkout"}
    with zipfile.ZipFile(archive, "x", zipfile.ZIP_LZMA) as packed:
        for path in sorted(folder.rglob("*")):
            if path.is_dir() or path.suffix == ".png":
                continue
            content = path.read_bytes()
            if path.suffix in _TEXT_WITH_PATHS:
                for place, neutral in places.items():
                    content = content.replace(bytes(place), neutral.encode())
            packed.writestr(path.relative_to(folder).as_posix(), content)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("format", choices=optimizer_runs.PICKLES)
    parser.add_argument(
        "kind", choices=["states", "pickles", "adapters", "folders", "muon", "norms"]
    )
    arguments = parser.parse_args()
    print(f"Recording with {hydra_optim.__file__}")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        _record(arguments.format, arguments.kind)
        _refuse_mixed_imports()
        _pack(Path.cwd(), HERE / f"format_{arguments.format}_{arguments.kind}.zip")


if __name__ == "__main__":
    main()
