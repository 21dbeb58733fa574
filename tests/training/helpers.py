"""Runs train.py's command lines in this process, which saves the seconds that imports take."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hydra_optim.config.overrides import quoted
from hydra_optim.training.app import main
from tests.helpers import ROOT


def train(folder, *overrides):
    """A run of three small steps in `folder`, unless overridden. Returns its result.json."""
    brief = ["trainer.max_steps=3", "trainer.batch_size=16", "trainer.device=cpu"]
    main([f"hydra.run.dir={quoted(str(folder))}", *brief, *overrides])
    return json.loads((folder / "result.json").read_text(encoding="utf-8"))


def skip_slow_parts(monkeypatch):
    """Two things take longer than a toy run: curves.png, and a first composition for hydra.mode."""
    monkeypatch.setattr("hydra_optim.training.job.plot_curves", lambda *_: None)
    monkeypatch.setattr("hydra._internal.hydra.Hydra.get_mode", lambda *_, **__: None)


def refusal(capsys, *arguments):
    """What a command line that must fail says: one line, and no traceback."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main(list(arguments))
    assert stop.value.code == 1
    [line] = capsys.readouterr().err.splitlines()
    return line


def torchrun(ranks, *arguments, nodes=1, timeout=400):
    """Run torchrun in the checkout, on loopback, once for each node. Returns the first node's."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    interfaces = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]

    def run(node):
        return subprocess.run(
            [*launcher, f"--nnodes={nodes}", f"--node-rank={node}", *address, *arguments],
            cwd=ROOT,
            env=os.environ | interfaces | {"HYDRA_FULL_ERROR": "0"},
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    with ThreadPoolExecutor(nodes) as pool:
        results = list(pool.map(run, range(nodes)))
    for done in results:
        assert done.returncode == 0, done.stderr
    return results[0]
