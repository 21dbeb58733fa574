"""`trainer.init` on checkpoints as people save them, and on files that only look like one."""

import argparse
import collections
import gzip
import io
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.optim.swa_utils import AveragedModel

from hydra_optim import ConfigError, OptimWarning
from hydra_optim.training.trained import Trained
from tests.helpers import assert_identical
from tests.training.toys import Net, final_weights, train_toy

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")


def net():
    layers = {"stem": nn.Linear(2, 3), "norm": nn.LayerNorm(3), "head": nn.Linear(3, 2)}
    return nn.Sequential(collections.OrderedDict(layers))


def under(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def adam_state(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def loaded(file):
    model = net()
    source, _ = Trained.read(str(file)).load_into(model, None, OmegaConf.create())
    return dict(model.state_dict()), source.removeprefix(str(file)).removeprefix(", under ")


NOTES = {
    "best": np.float64(0.9),
    "rng": np.random.RandomState(0).get_state(),
    "args": argparse.Namespace(out=Path("runs")),
    "cfg": OmegaConf.create({"lr": 0.1, "sizes": [1, 2], "name": "a"}),
    "history": collections.defaultdict(list, loss=[1.0]),
}
LAYOUTS = {
    "model_state_dict": lambda m: {
        "loss": torch.tensor(0.3),
        "optimizer_state_dict": adam_state(m),
        "model_state_dict": m.state_dict(),
    },
    "net": lambda m: {"net": under("module.", m), **NOTES},
    "weights": lambda m: {"model": "resnet", "weights": under("_orig_mod.", m)},
    "state.model": lambda m: {"state": {"model": m.state_dict()}},
    "0": lambda m: (m.state_dict(), adam_state(m), 3),
    "state_dict.model": lambda m: {"state_dict": under("model.", m) | {"loss.w": torch.ones(2)}},
    "model_ema.module": lambda m: {
        "model": net().state_dict(),
        "model_ema": AveragedModel(m).state_dict(),
    },
    "ema_state": lambda m: {"state": net().state_dict(), "ema_state": m.state_dict()},
    "G": lambda m: {"D": nn.Linear(2, 1).state_dict(), "G": m.state_dict()},
    "": lambda m: {k.replace(".", "._orig_mod."): v for k, v in m.state_dict().items()},
}


@pytest.mark.parametrize("place", LAYOUTS)
def test_the_weights_are_found_wherever_they_are(tmp_path, place):
    torch.save(LAYOUTS[place](model := net()), tmp_path / "file.pth")
    weights, found = loaded(tmp_path / "file.pth")
    assert_identical(weights, dict(model.state_dict()))
    assert found == place


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("misnamed.bin", safetensors.torch.save_file),
        ("misnamed.safetensors", torch.save),
        ("old.pth", lambda w, f: torch.save({"net": w}, f, _use_new_zipfile_serialization=False)),
    ],
)
def test_the_content_tells_the_format(tmp_path, name, save):
    save(weights := dict(net().state_dict()), tmp_path / name)
    assert_identical(loaded(tmp_path / name)[0], weights)


def test_two_models_that_fit_are_a_doubt_unless_they_are_equal(tmp_path):
    student, file = net(), tmp_path / "file.pth"
    torch.save({"student": student.state_dict(), "teacher": net().state_dict()}, file)
    with pytest.warns(OptimWarning, match="under student and under teacher. The first are used"):
        assert_identical(loaded(file)[0], dict(student.state_dict()))
    torch.save({"last": student.state_dict(), "best": student.state_dict()}, file)
    loaded(file)


def saved(content, save=torch.save):
    save(content, buffer := io.BytesIO())
    return buffer.getvalue()


def tar(content, buffer):
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(content))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\n", "git lfs pull"),
        (lambda: b"/annex/objects/SHA256E-s1--ab.pt\n", "git annex get"),
        (lambda: b"\n<!DOCTYPE html><title>Sign in</title>", "is a web page"),
        (lambda: b'{"error": "not found"}', "is a text file"),
        (lambda: bytes(2000), "unfinished copy"),
        (lambda: gzip.compress(saved(net().state_dict())), "Unpack it"),
        (lambda: saved("weights.pt", tar), "Unpack it"),
        (lambda: saved(np.ones(2), lambda w, f: np.savez(f, w=w)), "an archive of w.npy"),
        (lambda: saved(net().state_dict())[:-200], "truncated or damaged"),
        (lambda: safetensors.torch.save(net().state_dict())[:-8], "truncated or damaged"),
        (lambda: saved(torch.jit.script(net()), torch.jit.save), "TorchScript"),
        (lambda: saved(net()), r"has torch.nn.modules.*state_dict\(\) by itself"),
        (lambda: saved(torch.ones(2)), "no named tensors"),
        (lambda: saved(adam_state(net())), "Its keys are state, param_groups"),
        (lambda: saved({"net": nn.Linear(2, 2).state_dict()}), "for another model: stem.weight"),
        (lambda: saved(nn.Sequential(net(), net()).state_dict()), "for another model"),
    ],
)
def test_what_is_no_weights_file_is_named(tmp_path, make, cause):
    (tmp_path / "file.pt").write_bytes(make())
    with pytest.raises(ConfigError, match=cause):
        loaded(tmp_path / "file.pt")


@pytest.mark.parametrize("function", [os.mkdir, np.save])
def test_no_code_of_the_file_is_run(tmp_path, function):
    class Note:
        def __reduce__(self):
            return function, (str(tmp_path / "made"), 0o700)

    torch.save({"net": net().state_dict(), "note": Note()}, tmp_path / "file.pt")
    if function is np.save:  # numpy's objects are passed over
        loaded(tmp_path / "file.pt")
    else:
        with pytest.raises(ConfigError, match="mkdir"):
            loaded(tmp_path / "file.pt")
    assert list(tmp_path.iterdir()) == [tmp_path / "file.pt"]


@pytest.mark.usefixtures("no_curves")
def test_a_run_starts_from_a_checkpoint_and_says_from_which_part(tmp_path, capsys):
    weights = Net(3).state_dict()
    torch.save({"epoch": 3, "model_state_dict": weights}, tmp_path / "theirs.tar")
    train_toy(tmp_path / "run", f"trainer.init={tmp_path}/theirs.tar", "trainer.max_steps=0")
    assert "under model_state_dict" in " ".join(capsys.readouterr().out.split())
    assert_identical(dict(final_weights(tmp_path / "run")), dict(weights))
