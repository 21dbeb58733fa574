import json
import shutil
import subprocess
import sys

import pytest
from omegaconf import OmegaConf

import hydra_optim
from hydra_optim.training.app import main
from hydra_optim.training.runs.results import read_result
from tests.training.helpers import ROOT, refusal
from tests.training.toys import BODY, TOY, after_step, contents, last_checkpoint, train_toy


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch, no_curves):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HYDRA_FULL_ERROR", raising=False)


@pytest.mark.slow
def test_the_main_job_learns_the_digits(tmp_path, capsys, monkeypatch):
    monkeypatch.undo()  # nothing is skipped here
    monkeypatch.chdir(tmp_path)
    main(["optimizer=adamw", "group=vision_lowlr", "trainer.device=cpu"])

    [folder] = tmp_path.glob("outputs/*/*")
    result = json.loads((folder / "result.json").read_text())
    assert (result["format"], result["status"], result["steps"]) == (1, "finished", 300)
    assert result["val_accuracy"] >= 0.95
    planned = json.loads((folder / "plan.json").read_text())["parameters"]
    for name, parameter in planned.items():
        assert parameter["lr"] == pytest.approx(1e-4 if name.startswith("vision.") else 1e-3)
    assert all(group["fused"] for group in last_checkpoint(folder)["optimizer"]["param_groups"])
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert "step 300/300" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("optimizer=adamww", "Did you mean 'adamw'?"),
        ("group=vision_lowr", "Did you mean 'vision_lowlr'?"),
        ("model=two_towers", "Did you mean 'two_tower'?"),
        ("-m optimizer=adamw,sdg", "Did you mean 'sgd'?"),
        ("-m trainer.max_step=3,4", "Did you mean 'max_steps'?"),
        ("trainer.max_step=3", "trainer.max_step=3: unknown key. Did you mean 'max_steps'?"),
        ("+trainer.max_epochs=3", "unknown key. Did you mean 'epochs'?"),
        ("epochs=3", "Did you mean 'trainer.epochs'?"),
        ("trainer.epochs=0", "must be above 0"),
        ("trainer.eval_every=0", "To turn it off, write null"),
        ("trainer.select=bets", "Did you mean 'best'?"),
        ("trainer.init=nowhere", "neither a run's folder nor a weights file"),
        ("augment=lihgt", "Did you mean 'light'?"),
        ("augment.auto_augment=rnad", "augment.auto_augment='rnad': timm refuses it"),
        ("experiment=mine", "No experiment/ or conf/experiment/ is here"),
        ("lr=0.1", "Did you mean 'optimizer.lr'?"),
        ("+batch_size=8", "Did you mean 'trainer.batch_size'?"),
        ("+sead=1", "Did you mean 'seed'?"),
        ("optimizer.lr=0,001", "as in 0.001"),
        ("optimizer.lr=1,5e-3", "as in 1.5e-3"),
        ("-m optimizer.lr=0,001", "as in 0.001"),
        ("-m optimizer.lr=0,01,0,1", "with a point"),
        ("optimizer.lr=0.1,0.2", "needs -m"),
        ("optimizer.lr 0.1", "expected key=value"),
        ("--optimizer.lr=0.1", "optimizer.lr=0.1"),
        ("optimizer.lr=nan", "expected a finite number"),
        ("explain=a[0", "explain='a[0'"),
        ("explain=visoin.*", "matches no parameter"),
        ("trainer.max_steps=0", "trainer.max_steps=0: must be at least 1"),
        ("trainer.max_steps=true", "trainer.max_steps=True: expected a number"),
        ("trainer.batch_size=1.5", "expected a whole number"),
        ("trainer.precision=bf61", "Did you mean 'bf16'?"),
        ("trainer.strategy=fsdp2", "Did you mean 'fsdp'?"),
        ("trainer.device=gpu", "trainer.device='gpu': expected auto, cpu, cuda"),
        ("trainer.device=cuda:99", "needs cuda device 99"),
        ("trainer.compile=maybe", "expected true or false"),
        ("seed=-1", "seed=-1: must be at least 0"),
        ("seed=${nowhere}", "nowhere"),
        ("resume=nowhere", "nowhere has no run.yaml"),
        ("+group.x.select.name=visoin +group.x.lr_mult=2", "matches nothing"),
        ("+optimizer.momentum=0.9", "momentum"),
        ("optimizer=adahessian trainer.compile=true", "needs second derivatives"),
        ("optimizer=adahessian trainer.precision=fp16", "Use bf16"),
        ("hydra.run.dir=new/deep/run optimizer.lr=-1", "optimizer.lr=-1"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing_behind(arguments, expected, tmp_path, capsys):
    assert expected in refusal(capsys, *arguments.split())
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("group", "text", "expected"),
    [
        ("optimizer", "_target_: torch.optim.SGD\n\tlr: 0.1", "mine.yaml"),
        ("recipe", "grad_clip: {norm: 1}", "@package _global_"),
    ],
)
def test_a_broken_preset_of_the_users_is_explained(tmp_path, capsys, group, text, expected):
    (tmp_path / group).mkdir()
    (tmp_path / group / "mine.yaml").write_text(text)
    assert expected in refusal(capsys, "--config-dir=.", f"{group}=mine")


@pytest.mark.parametrize(
    ("override", "ending"),
    [
        ("trainer.max_epochs=3", "Did you mean 'epochs'?"),
        ("data.val_shar=0.1", "Did you mean 'val_share'?"),
        ("grad_clip.nrm=1", "Did you mean 'norm'?"),
        ("optimizer.eps=1", "write +optimizer.eps=1"),
    ],
)
def test_a_plus_is_advised_only_where_it_helps(capsys, override, ending):
    assert refusal(capsys, override).endswith(ending)


def test_a_missing_extra_is_found_before_anything_is_written(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert "pip install tensorboard" in refusal(capsys, *TOY, "trainer.tensorboard=true")
    assert not contents(tmp_path)


def test_a_traceback_comes_when_asked_for(monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises(hydra_optim.ConfigError, match="max_steps"):
        main(["trainer.max_steps=0"])


def test_a_crash_is_one_line_with_its_traceback_in_the_log(tmp_path, capsys, monkeypatch):
    after_step(monkeypatch, 6, lambda trainer: 1 / 0)
    with pytest.raises(SystemExit, match="1"):
        train_toy(tmp_path)
    assert capsys.readouterr().err.splitlines() == [
        "Error: ZeroDivisionError: division by zero",
        "Set HYDRA_FULL_ERROR=1 to see the traceback.",
    ]
    result = read_result(tmp_path)
    assert (result["status"], result["steps"]) == ("failed", 5)
    assert "Traceback" in (tmp_path / "train.log").read_text()


def test_help_and_typos_are_answered_without_torch():
    script = """
import sys
from hydra_optim.training.app import main
for arguments in (["--help"], ["optimizer=adamww"], ["+trainer.epoch=3"]):
    try:
        main(arguments)
    except SystemExit:
        pass
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "vision_lowlr" in done.stdout
    assert "Did you mean 'adamw'?" in done.stderr


def test_a_checkout_without_symbolic_links_has_the_presets(tmp_path):
    shutil.copy(ROOT / "train.py", tmp_path)
    skipped = shutil.ignore_patterns("conf", "__pycache__")
    shutil.copytree(ROOT / "hydra_optim", tmp_path / "hydra_optim", ignore=skipped)
    (tmp_path / "hydra_optim/conf").write_text("../conf")  # what git leaves in a link's place
    shutil.copytree(ROOT / "conf", tmp_path / "conf")
    (tmp_path / "conf/optimizer/only_here.yaml").write_text("_target_: my.Optimizer")
    command = [sys.executable, "train.py", "--cfg=job", "optimizer=lookahead_only_here"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "_target_: my.Optimizer" in done.stdout, done.stderr


def test_a_dry_run_allocates_no_weights_and_draws_the_schedule(tmp_path, capsys):
    main([*TOY, *BODY, f"+model.width={10**10}", "dry_run=true", "hydra.run.dir=dry"])
    assert "body" in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "dry").iterdir()] == ["schedule.png"]


def test_explain_shows_the_arithmetic_and_writes_nothing(tmp_path, capsys):
    main([*TOY, *BODY, "explain=body.0.w*"])
    shown = capsys.readouterr().out
    assert "body.0.weight" in shown
    assert "0.01" in shown
    assert "head.weight" not in shown
    assert not contents(tmp_path)


def test_a_top_level_key_may_serve_as_a_variable(tmp_path):
    train_toy(tmp_path, "+base=0.125", "optimizer.lr=${base}")
    assert OmegaConf.load(tmp_path / "run.yaml").config.optimizer.lr == 0.125


def test_folders_may_have_any_name(tmp_path, capsys):
    main([*TOY, "hydra.run.dir=données"])
    main(["resume=données", "trainer.max_steps=13"])
    assert read_result(tmp_path / "données")["steps"] == 13

    train_toy(tmp_path / "[red] a, b's $x")
    assert "[red] a, b's $x" in capsys.readouterr().out


def test_options_may_follow_overrides(capsys):
    main(["optimizer=sgd", "--cfg", "job", "seed=7"])
    shown = OmegaConf.create(capsys.readouterr().out)
    assert (shown.optimizer._target_, shown.seed) == ("torch.optim.SGD", 7)


def test_a_warning_is_one_line_and_comes_once(tmp_path, capsys):
    train_toy(tmp_path, "+group.x.select.name=[body,nowhere]", "+group.x.lr_mult=2")
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("Warning: group.x.select")
