"""A job starts with the memory that the first one had, and a resume keeps no checkpoint."""

import contextlib
import functools
import gc
import sys
import weakref

import pytest
import torch
import torch.distributed as dist

from hydra_optim.training import job
from hydra_optim.training.app import main
from hydra_optim.training.trainer import Trainer
from tests.training.toys import STATEFUL, TOY, after_step, assert_same_run, interrupt, train_toy

pytestmark = pytest.mark.usefixtures("no_curves")

GRID = ["seed=0,1,2"]
SEARCH = ["hydra/sweeper=lr_ratios", "hydra.sweeper.budget=3"]


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def survivors(monkeypatch, no_automatic_collection):
    """For each job: how many weights of earlier ones were alive as it began to build."""
    weights, counts, build = [], [], job.build_task

    def counted(*args):
        counts.append(sum(ref() is not None for ref in weights))
        return build(*args)

    def noted(trainer, *args, start=Trainer.__init__):
        start(trainer, *args)
        weights.extend(map(weakref.ref, trainer.model.parameters()))

    monkeypatch.setattr(job, "build_task", counted)
    monkeypatch.setattr(Trainer, "__init__", noted)
    for name in ("_report", "_report_search"):
        monkeypatch.setattr(f"hydra_optim.training.sweep.{name}", lambda *_: None)
    return counts


def sweep(folder, *overrides):
    brief = ["trainer.max_steps=2", "trainer.batch_size=8", "trainer.device=cpu"]
    main(["-m", f"hydra.sweep.dir={folder}", *TOY, *STATEFUL, *brief, *overrides])


@pytest.mark.parametrize("fails", [False, True], ids=["finished", "failed"])
@pytest.mark.parametrize("jobs", [GRID, SEARCH], ids=["grid", "search"])
def test_a_jobs_model_is_gone_before_the_next(tmp_path, monkeypatch, survivors, jobs, fails):
    if fails:
        after_step(monkeypatch, 1, lambda trainer: trainer.model.no_such_layer)
    with pytest.raises(SystemExit) if fails else contextlib.nullcontext():
        sweep(tmp_path, *jobs)
    assert survivors == [0, 0, 0]
    assert ("no_such_layer" in (tmp_path / "0/train.log").read_text()) == fails


@pytest.mark.slow
def test_a_compiled_jobs_model_is_gone_too(tmp_path, monkeypatch, survivors):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    sweep(tmp_path, "seed=0,1", "trainer.compile=true")
    assert survivors == [0, 0]


@pytest.fixture(scope="module")
def gpu_only_group():
    """Like NCCL, it refuses CPU tensors. Made once, since torch's caches outlive a group."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group("cuda:gloo", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@pytest.fixture
def one_rank(gpu_only_group, monkeypatch):
    """Call it, and later runs are as under torchrun."""

    def join():
        for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
            monkeypatch.setenv(name, value)

    return join


each_strategy = pytest.mark.parametrize(
    "strategy",
    [
        "ddp",
        pytest.param(
            "fsdp", marks=pytest.mark.skipif(torch.__version__ < "2.7", reason="not on a CPU")
        ),
    ],
)


@each_strategy
def test_a_distributed_jobs_model_is_gone_too(tmp_path, survivors, one_rank, strategy):
    one_rank()
    sweep(tmp_path, "seed=0,1", f"trainer.strategy={strategy}")
    assert survivors == [0, 0]


@each_strategy
def test_a_cpu_job_runs_on_a_group_that_has_only_a_gpu_back_end(tmp_path, one_rank, strategy):
    train_toy(tmp_path / "alone", *STATEFUL)
    one_rank()
    interrupt(tmp_path / "run", 5, *STATEFUL, f"trainer.strategy={strategy}")
    main([f"resume={tmp_path / 'run'}"])
    assert_same_run(tmp_path / "run", tmp_path / "alone", tolerance=1e-5)


@each_strategy
def test_a_checkpoint_stays_as_it_was_read_and_is_then_freed(
    tmp_path, monkeypatch, no_automatic_collection, one_rank, strategy
):
    interrupt(tmp_path, 5, *STATEFUL)
    one_rank()
    loaded, alive, load = [], [], Trainer.load_state_dict

    def noted(trainer, state):
        before = torch.utils._pytree.tree_leaves(state)
        load(trainer, state)
        # Shards left in it would be on the GPU, beside the model's own.
        assert list(map(id, torch.utils._pytree.tree_leaves(state))) == list(map(id, before))
        loaded.extend(weakref.ref(x) for x in before if torch.is_tensor(x) and x.ndim == 2)

    monkeypatch.setattr(Trainer, "load_state_dict", noted)
    after_step(monkeypatch, 1, lambda _: alive.extend(ref for ref in loaded if ref() is not None))
    main([f"resume={tmp_path}", f"trainer.strategy={strategy}"])
    assert loaded and not alive
