"""Each way to install gives every preset, and the C kernels if there is a compiler."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("cc"), reason="needs cc")]

PROBE = """
import logging, sys, torch, hydra_optim
from hydra_optim import kernels

logging.basicConfig(level=logging.INFO, stream=sys.stdout)
assert hydra_optim.__file__.startswith(sys.argv[1])
assert hydra_optim.compose("optimizer=lookahead_sgd").optimizer._target_ == "torch.optim.SGD"
assert kernels.norms([torch.tensor([3.0, 4.0])]).item() == 5
"""


@pytest.fixture
def source(tmp_path):
    """What a user would get of this repository, with one more plugin for Hydra."""
    copy = tmp_path / "source"
    ignore = shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("hydra_optim", "hydra_plugins", "conf"):
        if (ROOT / name).exists():
            shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=ignore)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    (copy / "hydra_plugins/another").mkdir(parents=True)
    (copy / "hydra_plugins/another/__init__.py").touch()
    return copy


def run(*command, cwd, **environment):
    environment = os.environ | {"HYDRA_OPTIM_KERNELS": "auto"} | environment
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in files if path.suffix not in (".pyc", ".so")}


def install(what, source, **environment):
    """Install, check that nothing is missing, and return what the log says of the kernels."""
    target = source.parent / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    pip += ["--no-index", "--no-cache-dir", "--no-compile", "--target", target]
    run(*pip, what, cwd=source.parent, **environment)
    presets = {"conf" / path for path in files_in(ROOT / "conf")}
    assert files_in(target / "hydra_optim") == files_in(ROOT / "hydra_optim") | presets
    assert files_in(target / "hydra_plugins") == files_in(source / "hydra_plugins")
    assert not (target / "hydra_plugins/__init__.py").exists()
    return run(sys.executable, "-c", PROBE, target, cwd=target, PYTHONPATH=str(target))


def build(kind, source):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    run(sys.executable, "-c", code, cwd=source)
    return next(Path(source, "dist").iterdir())


@pytest.mark.parametrize("kind", ["wheel", "sdist"])
def test_from_a_distribution(source, kind):
    assert "cpu: C (" in install(build(kind, source), source)


def test_from_a_git_url(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Add all"]):
        run("git", *command, cwd=source)
    assert "cpu: C (" in install(f"git+{source.as_uri()}", source)


@pytest.mark.parametrize("text", ["../conf", None])
def test_with_no_symbolic_links_and_no_compiler(source, text):
    link = source / "hydra_optim/conf"
    link.unlink()
    if text:
        link.write_text(text)
    log = install(source, source, CC="no-such-compiler")
    assert "cpu: torch operators. The C kernels are not built." in log


def test_with_a_compiler_that_has_no_openmp(source):
    compiler = source.parent / "cc"
    compiler.write_text('#!/bin/sh\ncase " $* " in *" -fopenmp "*) exit 1;; esac\nexec cc "$@"\n')
    compiler.chmod(0o755)
    assert "cpu: C (one thread" in install(source, source, CC=str(compiler))
