"""Two nodes of one gloo rank each, on loopback. One launch does every run, as it takes seconds."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from hydra_optim.training import sharding
from hydra_optim.training.app import main
from hydra_optim.training.runs.results import read_result
from tests.training.helpers import skip_slow_parts, torchrun
from tests.training.toys import NOISY, STATEFUL, TOY, after_step, assert_same_run, interrupt

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("no_curves"),
    pytest.mark.skipif(torch.__version__ < "2.7", reason="its FSDP2 cannot gather again on a CPU"),
]

RUN = (*TOY, *STATEFUL, "trainer.device=cpu", "trainer.batch_size=8", "trainer.accumulate=2")
FROZEN = ("+group.x.select.name=body.0.weight", "+group.x.freeze=true")
MUON = ("group=muon", "+roles.hidden_matrix.name=body.0.weight")
BEST = ("trainer.select=best", "trainer.patience=2", "trainer.eval_every=1")
STRATEGIES = ["ddp", "fsdp"]


def on_each_rank(root):
    """What torchrun runs: this file is its own script."""
    assert os.environ["LOCAL_RANK"] == "0", "each rank is to be the first of its node"
    sharding.MIN_BLOCK_SIZE = 0
    rank, exits = os.environ["RANK"], {}

    def run(name, *overrides, stop_at=None):
        with pytest.MonkeyPatch.context() as patch:
            skip_slow_parts(patch)
            if stop_at and rank == "1":
                after_step(patch, stop_at, lambda trainer: signal.raise_signal(signal.SIGTERM))
            try:
                # Each rank is told its own folder, as happens when their clocks differ.
                main([*overrides, f"hydra.run.dir={root}/{name}{'-stray' * int(rank)}"])
            except SystemExit as stop:
                exits[name] = stop.code

    for name in STRATEGIES:
        strategy = f"trainer.strategy={name}"
        run(name, *RUN, strategy)
        run(f"{name}-stopped", *RUN, strategy, stop_at=5)
        run(f"{name}-from-one", f"resume={root}/one-stopped", strategy)
        run(f"{name}-fp16", *RUN, strategy, "trainer.precision=fp16")
        run(f"{name}-noisy", *RUN, *NOISY, strategy)
        run(f"{name}-noisy-resumed", *RUN, *NOISY, strategy, stop_at=2)
        run(f"{name}-noisy-resumed", f"resume={root}/{name}-noisy-resumed")
        run(f"{name}-frozen", *RUN, *FROZEN, strategy)
        run(f"{name}-best", *RUN, *BEST, strategy)
        run(f"{name}-scored", *RUN, f"trainer.init={root}/one", "trainer.max_steps=0", strategy)
    run("fsdp-muon", *RUN, *MUON, "trainer.strategy=fsdp", stop_at=5)
    run("fsdp-muon", f"resume={root}/fsdp-muon")
    run("unused", *RUN, "+model.spare=true", "trainer.find_unused_parameters=true")
    run("refused", *RUN, "trainer.strategy=fsdp", "optimizer=adamp")
    run("uneven", *RUN, "trainer.batch_size=7")
    run("ddp", *RUN, "seed=1")
    run("sweep", "-m", *RUN, "seed=0,-1,1", f"hydra.sweep.dir={root}/sweep")
    Path(root, f"exits-{rank}.json").write_text(json.dumps(exits))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        skip_slow_parts(patch)
        main([*RUN, f"hydra.run.dir={root}/one"])
        interrupt(root / "one-stopped", 2, *RUN)

    done = torchrun(1, "-m", "tests.training.test_distributed", str(root), nodes=2)
    (root / "stdout").write_text(done.stdout)
    (root / "stderr").write_text(done.stderr)
    return root


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_ranks_agree_with_one_process(runs, strategy):
    assert_same_run(runs / strategy, runs / "one", tolerance=1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_checkpoint_resumes_on_another_number_of_ranks(runs, strategy):
    assert read_result(runs / f"{strategy}-stopped")["steps"] == 5
    main([f"resume={runs}/{strategy}-stopped"])
    assert_same_run(runs / f"{strategy}-stopped", runs / "one", tolerance=1e-5)
    assert_same_run(runs / f"{strategy}-from-one", runs / "one", tolerance=1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_on_the_same_ranks_a_resume_is_exact(runs, strategy):
    assert_same_run(runs / f"{strategy}-noisy-resumed", runs / f"{strategy}-noisy")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fp16_follows_fp32(runs, strategy):
    loss = read_result(runs / f"{strategy}-fp16")["val_loss"]
    assert loss == pytest.approx(read_result(runs / "one")["val_loss"], rel=0.05)


def test_frozen_and_unused_parameters_are_left_alone(runs):
    main([*RUN, *FROZEN, f"hydra.run.dir={runs}/one-frozen"])
    for strategy in STRATEGIES:
        assert_same_run(runs / f"{strategy}-frozen", runs / "one-frozen", tolerance=1e-5)
    assert read_result(runs / "unused")["status"] == "finished"


def test_muon_on_shards_agrees_with_one_process_through_a_resume(runs):
    main([*RUN, *MUON, f"hydra.run.dir={runs}/one-muon"])
    assert_same_run(runs / "fsdp-muon", runs / "one-muon", tolerance=1e-5)


def test_ranks_stop_early_and_score_as_one_process_does(runs):
    main([*RUN, *BEST, f"hydra.run.dir={runs}/one-best"])
    assert read_result(runs / "one-best")["stopped_early"]
    for strategy in STRATEGIES:
        assert_same_run(runs / f"{strategy}-best", runs / "one-best", tolerance=1e-5)
        loss = read_result(runs / f"{strategy}-scored")["val_loss"]
        assert loss == pytest.approx(read_result(runs / "one")["val_loss"], rel=1e-5)


def test_there_is_one_folder_and_one_voice(runs):
    assert not list(runs.glob("*stray"))
    assert (runs / "stdout").read_text().count(f"(fsdp): {runs}/fsdp\n") == 1
    assert len((runs / "sweep/summary.csv").read_text().splitlines()) == 4
    assert read_result(runs / "sweep/2")["status"] == "finished"


def test_all_ranks_stop_together(runs):
    stopped = [f"{name}-{run}" for name in STRATEGIES for run in ("stopped", "noisy-resumed")]
    stopped.append("fsdp-muon")
    failed = ["refused", "uneven", "ddp", "sweep"]
    for rank in (0, 1):
        exits = json.loads((runs / f"exits-{rank}.json").read_text())
        assert exits == dict.fromkeys(stopped, 128 + signal.SIGTERM) | dict.fromkeys(failed, 1)


def test_what_cannot_work_is_refused_by_name(runs):
    errors = (runs / "stderr").read_text()
    assert "AdamP" in errors
    assert "trainer.batch_size=7: the 2 ranks share each batch" in errors
    assert "holds a run with another config" in errors
    assert not (runs / "refused").exists()


if __name__ == "__main__":
    on_each_rank(sys.argv[1])
