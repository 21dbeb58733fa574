import multiprocessing
import os
import random
import resource
import shutil
import signal
import time
import warnings
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from omegaconf import OmegaConf

import hydra_optim
from hydra_optim.training.app import main
from hydra_optim.training.job import Job
from hydra_optim.training.reports.metrics import read_metrics
from hydra_optim.training.runs.checkpoints import save_tensors
from hydra_optim.training.runs.checksums import is_intact
from hydra_optim.training.runs.results import read_result
from tests.training.helpers import refusal
from tests.training.toys import (
    NOISY,
    STATEFUL,
    TOY,
    after_step,
    assert_same_run,
    contents,
    interrupt,
    last_checkpoint,
    train_toy,
)

pytestmark = pytest.mark.usefixtures("no_curves")

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.mark.parametrize(
    ("step", "by", "overrides"),
    [
        (2, signal.SIGINT, STATEFUL),
        (5, signal.SIGTERM, (*STATEFUL, "trainer.accumulate=2")),
        (12, signal.SIGTERM, STATEFUL),
        (5, signal.SIGINT, ("trainer.precision=fp16", "optimizer=sgd")),
        (9, signal.SIGINT, ("schedule=plateau", "schedule.patience=0", "optimizer.lr=1")),
        (5, signal.SIGINT, ("trainer.workers=1",)),
        (5, signal.SIGINT, ("optimizer=adahessian",)),
        (5, signal.SIGINT, ("group=muon", "+roles.hidden_matrix.name=body.0.weight")),
        (5, signal.SIGINT, ("optimizer._target_=schedulefree.AdamWScheduleFree",)),
    ],
)
def test_a_signal_saves_and_the_run_goes_on_bit_for_bit(tmp_path, step, by, overrides):
    train_toy(tmp_path / "unbroken", *NOISY, *overrides)
    interrupt(tmp_path / "broken", step, *NOISY, *overrides, by=by)
    assert last_checkpoint(tmp_path / "broken")["step"] == step
    main([f"resume={tmp_path / 'broken'}"])
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize(("pause", "saved"), [(0, 6), (0.6, 4)])
def test_a_second_ctrl_c_does_not_wait_unless_it_is_an_echo(tmp_path, monkeypatch, pause, saved):
    def press_twice(trainer):
        signal.raise_signal(signal.SIGINT)
        time.sleep(pause)
        signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    after_step(monkeypatch, 6, press_twice)
    with pytest.raises(SystemExit, match="130"):
        train_toy(tmp_path)
    assert last_checkpoint(tmp_path)["step"] == saved
    assert signal.getsignal(signal.SIGINT) is handler


@pytest.mark.slow
def test_runs_killed_at_random_moments_resume_bit_for_bit(tmp_path):
    """KILLS=20 in the environment kills twenty."""
    context = multiprocessing.get_context("forkserver")  # imports torch once for all the runs
    context.set_forkserver_preload(
        ["hydra_optim.training.app", "hydra_optim.training.job", "torch._dynamo"]
    )
    run = [*TOY, *NOISY, *STATEFUL, "trainer.max_steps=40", "trainer.checkpoint_every=1"]
    main([*run, f"hydra.run.dir={tmp_path / 'unbroken'}"])

    moments = random.Random(0)
    for number in range(int(os.environ.get("KILLS", 3))):
        folder, step = tmp_path / str(number), moments.randrange(25)
        process = context.Process(target=main, args=([*run, f"hydra.run.dir={folder}"],))
        process.start()
        while process.is_alive() and steps_saved(folder) < step:
            time.sleep(0.001)
        time.sleep(moments.uniform(0, 0.02))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        print("killed with", sorted(path.name for path in folder.glob("checkpoints/*")))

        main([f"resume={folder}"])
        assert read_result(folder) == read_result(tmp_path / "unbroken")
        assert_same_run(folder, tmp_path / "unbroken")
        assert len(list(folder.glob("checkpoints/*"))) == 2


def steps_saved(folder):
    before_any = 0 if (folder / "run.yaml").exists() else -1
    return max(
        (int(path.stem[5:]) for path in folder.glob("checkpoints/step-*")), default=before_any
    )


def test_a_full_disk_is_explained_and_harms_no_checkpoint(tmp_path, monkeypatch, capsys):
    unbroken, folder = tmp_path / "unbroken", tmp_path / "run"
    wide = "+model.width=3000"
    train_toy(unbroken, wide)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    small = (100_000, limits[1])  # the system then fails writes in the middle of a checkpoint
    after_step(monkeypatch, 6, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, small))
    try:
        message = refusal(capsys, *TOY, wide, "trainer.batch_size=16", f"hydra.run.dir={folder}")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "step-000000008.pt" in message
    assert "File too large" in message
    assert [path.name for path in folder.glob("checkpoints/*")] == ["step-000000004.pt"]
    main([f"resume={folder}"])
    assert_same_run(folder, unbroken)


def flip_a_weight(data):
    middle = data.index(b"/data/0") + 200
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def flipped(path, places):
    data = path.read_bytes()
    for place, bit in places:
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :])
        yield


def test_no_flipped_bit_passes_the_checksum(tmp_path):
    save_tensors(path := tmp_path / "file.pt", {"w": torch.arange(4.0)})
    assert is_intact(path)
    assert torch.load(path, weights_only=True, mmap=True)["w"].tolist() == [0, 1, 2, 3]
    places = [(place, place % 8) for place in range(path.stat().st_size)]
    assert not any(is_intact(path) for _ in flipped(path, places))


def test_a_file_without_a_checksum_passes_only_if_it_still_loads_right(tmp_path):
    saved = {"w": torch.arange(100.0)}
    torch.save(saved, path := tmp_path / "file.pt")
    assert is_intact(path)
    data = path.read_bytes()
    entry = data.rindex(b"PK\x01\x02", 0, data.rindex(b"/data/0"))
    in_directory = [*range(entry, entry + 57), *range(len(data) - 98, len(data))]
    for _ in flipped(path, [(place, bit) for place in in_directory for bit in range(8)]):
        if is_intact(path):
            torch.testing.assert_close(torch.load(path, weights_only=True), saved, rtol=0, atol=0)


def flip_the_directory(data):
    """Marks a tensor's entry as a folder, which no CRC of the archive covers."""
    place = data.rindex(b"PK\x01\x02", 0, data.rindex(b"/data/0")) + 38
    return data[:place] + bytes([data[place] ^ 0x10]) + data[place + 1 :]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-100], lambda data: b"", flip_a_weight, flip_the_directory]
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, capsys, damage):
    train_toy(tmp_path / "unbroken")
    interrupt(tmp_path / "run", 7)
    newest = tmp_path / "run/checkpoints/step-000000007.pt"
    newest.write_bytes(damage(newest.read_bytes()))
    main([f"resume={tmp_path / 'run'}"])
    assert "damaged. Going back to step-000000004.pt" in capsys.readouterr().err
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


class Intruder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("replace", "overrides", "expected"),
    [
        (lambda path: path.write_bytes(b"PK"), [], "no earlier checkpoint is intact"),
        (lambda path: torch.save({"format": 2}, path), [], "has format 2"),
        (lambda path: torch.save(Intruder(path.parent / "x"), path), [], "more than tensors"),
        (None, ["+model.width=16"], "body.0.weight is (15, 5) there and (16, 5) here"),
        (None, ["+model.spare=true"], "spare.weight is absent there"),
        (None, ["trainer.max_steps=2"], "already at step 3"),
        (lambda path: (path.parents[1] / "metrics.csv").write_text("a;b\n1;2\n"), [], "metrics"),
        (lambda path: (path.parents[1] / "run.yaml").write_text("["), [], "run.yaml is damaged"),
        (None, ["trainer.max_steps=3", "optimizer.lr=0.5"], "already at step 3"),
        (None, ["optimizer.lr=abc"], "expected a number"),
    ],
)
def test_a_resume_that_cannot_work_changes_nothing(tmp_path, capsys, replace, overrides, expected):
    interrupt(tmp_path, 3)
    if replace:
        replace(tmp_path / "checkpoints/step-000000003.pt")
    before = contents(tmp_path)
    assert expected in refusal(capsys, f"resume={tmp_path}", *overrides)
    assert contents(tmp_path) == before


def test_overrides_beside_resume_change_only_what_they_name(tmp_path, capsys):
    overrides = ("optimizer=sgd", "schedule=constant", "group=none", *STATEFUL)
    train_toy(tmp_path / "long", *overrides, "trainer.max_steps=20")
    train_toy(tmp_path / "short", *overrides)
    main([f"resume={tmp_path / 'short'}", "trainer.max_steps=20"])
    assert "trainer.max_steps: 12 -> 20" in capsys.readouterr().out
    assert_same_run(tmp_path / "short", tmp_path / "long")

    main([f"resume={tmp_path / 'short'}", "trainer.max_steps=21", "group.body.lr_mult=0.25"])
    assert read_metrics(tmp_path / "short")[-1]["lr/body"] == 0.005


def test_another_preset_beside_resume_leaves_the_old_ones_arguments_behind(tmp_path):
    train_toy(tmp_path, "optimizer=sgd", "optimizer.momentum=0.5")
    main([f"resume={tmp_path}", "optimizer=adamw", "trainer.max_steps=13"])
    optimizer = OmegaConf.load(tmp_path / "run.yaml").config.optimizer
    assert optimizer == hydra_optim.compose("optimizer=adamw").optimizer


def test_a_run_of_format_1_resumes(tmp_path):
    """format_1/ is a run that was interrupted at step 5. Never make it again: users have such."""
    shutil.copytree(FORMAT_1, tmp_path / "old")
    (tmp_path / "anew").mkdir()
    shutil.copy(FORMAT_1 / "run.yaml", tmp_path / "anew")
    assert read_result(FORMAT_1)["steps"] == 5

    with warnings.catch_warnings(action="error", category=hydra_optim.OptimWarning):
        main([f"resume={tmp_path / 'old'}"])
    main([f"resume={tmp_path / 'anew'}"])
    assert "Steps 5 to 12" in (tmp_path / "old/train.log").read_text()
    assert "Changed" not in (tmp_path / "old/train.log").read_text()
    if torch.__version__ < "2.11":
        pytest.skip("this torch draws other dropout than the one that began the run")
    rows = (tmp_path / "anew/metrics.csv").read_text().splitlines(keepends=True)
    (tmp_path / "anew/metrics.csv").write_text("".join([rows[0], *rows[2:]]))  # it had no step 0
    newer_columns = "/rule:|skipped_steps"
    assert_same_run(tmp_path / "old", tmp_path / "anew", tolerance=1e-5, but=newer_columns)


def test_keys_that_a_run_of_format_1_lacks_are_no_change(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path / "old")
    main([*OmegaConf.load(FORMAT_1 / "run.yaml").overrides, f"hydra.run.dir={tmp_path / 'old'}"])
    assert "Steps 5 to 12" in (tmp_path / "old/train.log").read_text()


def test_resume_may_repeat_the_first_command(tmp_path):
    train_toy(tmp_path / "unbroken", *STATEFUL)
    interrupt(tmp_path / "run", 5, *STATEFUL)
    main([*TOY, *STATEFUL, f"resume={tmp_path / 'run'}"])
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_resume_alone_does_not_need_the_presets_that_the_run_came_from(tmp_path):
    preset = tmp_path / "mine/optimizer/mine.yaml"
    preset.parent.mkdir(parents=True)
    preset.write_text("{_target_: torch.optim.Adagrad, lr: 0.1}")
    mine = (f"--config-dir={tmp_path / 'mine'}", "optimizer=mine")
    train_toy(tmp_path / "unbroken", *mine)
    interrupt(tmp_path / "run", 5, *mine)
    preset.unlink()
    main([f"resume={tmp_path / 'run'}"])
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_resuming_into_another_folder_leaves_the_first_as_it_was(tmp_path):
    train_toy(tmp_path / "unbroken")
    interrupt(tmp_path / "first", 5)
    before = contents(tmp_path / "first")
    main([f"resume={tmp_path / 'first'}", f"hydra.run.dir={tmp_path / 'second'}"])
    assert contents(tmp_path / "first") == before
    assert_same_run(tmp_path / "second", tmp_path / "unbroken")


def test_the_same_command_resumes_its_folder_and_then_skips_it(tmp_path, capsys):
    interrupt(tmp_path, 5)
    finished = train_toy(tmp_path, "trainer.checkpoint_every=2")
    assert "Steps 5 to 12" in capsys.readouterr().out
    before = contents(tmp_path)
    assert train_toy(tmp_path) == finished
    assert "Already finished" in capsys.readouterr().out
    assert contents(tmp_path) == before


def test_another_configs_folder_is_neither_reused_nor_harmed(tmp_path, capsys):
    sweep = ["-m", *TOY, f"hydra.sweep.dir={tmp_path}"]
    main([*sweep, "seed=0,1"])
    before = contents(tmp_path / "0"), contents(tmp_path / "1")
    with pytest.raises(SystemExit, match="1"):
        main([*sweep, "seed=0,5,6"])
    assert "another config (seed: 1 -> 5)" in capsys.readouterr().out
    assert "seed: 0 -> 7" in refusal(capsys, *TOY, "seed=7", f"hydra.run.dir={tmp_path / '0'}")
    branch = (f"resume={tmp_path / '0'}", "seed=1", f"hydra.run.dir={tmp_path / '1'}")
    assert "resume: None -> " in refusal(capsys, *branch)
    assert "hydra.sweep.dir" in refusal(capsys, f"resume={tmp_path}")
    assert (contents(tmp_path / "0"), contents(tmp_path / "1")) == before
    assert read_result(tmp_path / "2")["status"] == "finished"


def test_a_job_that_failed_at_its_start_is_recorded_and_gives_up_its_folder(tmp_path):
    sweep = ["-m", *TOY, f"hydra.sweep.dir={tmp_path}"]
    with pytest.raises(SystemExit, match="1"):
        main([*sweep, "seed=-1"])
    assert "seed=-1" in read_result(tmp_path / "0")["error"]
    assert "seed=-1" in (tmp_path / "0/train.log").read_text()
    main([*sweep, "seed=1"])
    assert read_result(tmp_path / "0")["status"] == "finished"


@pytest.mark.parametrize("rate", [0.02, 0.5])
def test_of_two_runs_that_start_together_one_is_refused(tmp_path, monkeypatch, capsys, rate):
    train_toy(tmp_path / "rival")
    folder, build = tmp_path / "run", Job._build

    def build_while_the_rival_finishes(job, start):
        shutil.copytree(tmp_path / "rival", folder, dirs_exist_ok=True)
        return build(job, start)

    monkeypatch.setattr(Job, "_build", build_while_the_rival_finishes)
    message = refusal(capsys, *TOY, f"optimizer.lr={rate}", f"hydra.run.dir={folder}")
    assert "Another process has trained" in message
    assert sorted(filter(None, contents(folder).values())) == sorted(
        filter(None, contents(tmp_path / "rival").values())
    )


def test_two_processes_cannot_train_in_one_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("hydra_optim.tuning.files.LOCK_WAIT", 0)
    interrupt(tmp_path, 5)
    with FileLock(tmp_path / ".lock"):
        assert "Another process is training" in refusal(capsys, f"resume={tmp_path}")
    assert read_result(tmp_path)["status"] == "interrupted"
