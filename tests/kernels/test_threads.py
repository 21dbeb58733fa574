"""Small tensors are stepped in a fork of a process that has used its threads."""

import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

FORKS = """
import os, signal, torch

def step(count, size, dtype):
    from hydra_optim import kernels

    params, grads = ([torch.ones(size, dtype=dtype) for _ in range(count)] for _ in range(2))
    assert kernels.norms(grads).tolist() == [size**0.5] * count
    options = dict(lr=0.25, momentum=0, dampening=0, weight_decay=0, nesterov=False)
    kernels.sgd_(params, grads, [], None, **options)
    assert all(param.tolist() == [0.75] * size for param in params)
    assert torch.get_num_threads() == 2

def step_in_a_child(*arguments):
    if not (child := os.fork()):
        signal.alarm(60)
        step(*arguments)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, arguments

torch.set_num_threads(2)
torch.ones(1 << 20).sum()
step_in_a_child(20, 128**2, torch.float32)  # This child is the first to import the kernels.
step(20, 128**2, torch.float32)
for dtype in (torch.float32, torch.float64):  # The reference takes float64.
    step_in_a_child(3, 4, dtype)
    step_in_a_child(20, 181**2, dtype)
"""


def test_a_forked_child_steps_small_tensors():
    command = [sys.executable, "-c", FORKS]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_many_small_tensors_share_the_threads_where_there_was_no_fork():
    code = """
import numpy, torch
from hydra_optim.kernels.threads import thread_count

torch.set_num_threads(2)
print(thread_count(numpy.full(4096, 8)), thread_count(numpy.full(4097, 8)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).split() == [b"1", b"2"]
