"""setup.py on platforms that this machine is not, with a compiler that only takes notes."""

import os
import shutil
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import pytest

from hydra_optim.kernels import cpu
from hydra_optim.kernels.cpu import LIBRARY
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it starts from Linux")

BUILD = """
import importlib.machinery, runpy, sys, sysconfig
import setuptools.command.build_ext

platform, real_setup = sys.argv[1], setuptools.setup
if platform == "free-threaded":
    sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
    suffixes = importlib.machinery.EXTENSION_SUFFIXES
    suffixes[:] = [suffix for suffix in suffixes if "abi3" not in suffix]
else:
    sys.platform = platform

def setup(**options):
    sys.platform = "linux"  # setuptools itself must go on working
    real_setup(**options, script_args=["-q", "bdist_wheel"])

setuptools.setup = setup
runpy.run_path("setup.py")
"""
COMPILER = """#!/bin/sh
echo "$@" >> calls
while [ $# -gt 0 ]; do [ "$1" = -o ] && : > "$2"; shift; done
"""


@pytest.fixture
def build(tmp_path):
    """Gives the wheel's name, its libraries, and what the compiler was asked."""
    sources = LIBRARY.parent.relative_to(ROOT)
    shutil.copytree(ROOT / sources, tmp_path / sources, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "conf").mkdir()
    (tmp_path / "calls").touch()
    compiler = tmp_path / "cc"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)

    def on(platform):
        environment = os.environ | {"CC": str(compiler), "LDSHARED": str(compiler)}
        command = [sys.executable, "-c", BUILD, platform]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        [wheel] = (tmp_path / "dist").iterdir()
        with zipfile.ZipFile(wheel) as archive:
            libraries = [ROOT / name for name in archive.namelist() if name.endswith(".so")]
        return wheel.name, libraries, (tmp_path / "calls").read_text().split()

    return on


def test_linux_gets_openmp_and_one_wheel_for_every_python(build):
    name, libraries, flags = build("linux")
    assert "-cp311-abi3-" in name and libraries == [LIBRARY] and "-fopenmp" in flags


def test_a_free_threaded_python_gets_the_library_where_it_is_looked_for(build):
    name, libraries, _ = build("free-threaded")
    assert "abi3" not in name and libraries == [LIBRARY]


def test_macos_gets_no_second_openmp_runtime_from_a_compiler_that_has_one(build):
    _, libraries, flags = build("darwin")
    assert libraries == [LIBRARY] and "-fopenmp" not in flags


def test_windows_installs_without_asking_for_a_compiler(build):
    name, libraries, flags = build("win32")
    assert name.endswith("-py3-none-any.whl") and libraries == flags == []


def test_windows_is_not_told_to_install_again(monkeypatch):
    monkeypatch.setattr(cpu, "sys", SimpleNamespace(platform="win32"))
    with pytest.raises(OSError, match="do not build on Windows"):
        cpu._library.__wrapped__()
