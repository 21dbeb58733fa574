import pytest

from hydra_optim.training.app import main
from tests.training.helpers import torchrun, train
from tests.training.toys import NOISY, STATEFUL, assert_same_run, interrupt, train_toy

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_curves")]

CUDA = "trainer.device=cuda"


def test_cuda_agrees_with_the_cpu(tmp_path):
    train_toy(tmp_path / "cpu", *STATEFUL)
    train_toy(tmp_path / "cuda", *STATEFUL, CUDA)
    assert_same_run(tmp_path / "cuda", tmp_path / "cpu", tolerance=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_main_job_learns(tmp_path, precision):
    full_length = ("trainer.max_steps=300", "trainer.batch_size=64")
    result = train(
        tmp_path, "group=vision_lowlr", *full_length, CUDA, f"trainer.precision={precision}"
    )
    assert result["val_accuracy"] >= 0.93


def test_a_compiled_run_agrees_with_an_eager_one(tmp_path):
    train_toy(tmp_path / "eager", *STATEFUL, CUDA)
    train_toy(tmp_path / "compiled", *STATEFUL, CUDA, "trainer.compile=true")
    assert_same_run(tmp_path / "compiled", tmp_path / "eager", tolerance=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_resume_restores_the_devices_generator(tmp_path, precision):
    run = (*NOISY, *STATEFUL, CUDA, f"trainer.precision={precision}", "trainer.workers=1")
    train_toy(tmp_path / "unbroken", *run)
    interrupt(tmp_path / "broken", 5, *run)
    main([f"resume={tmp_path / 'broken'}"])
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken", tolerance=1e-6)


@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_moves_between_devices(tmp_path, first, second):
    train_toy(tmp_path / "unbroken", *STATEFUL)
    interrupt(tmp_path / "moved", 5, *STATEFUL, f"trainer.device={first}")
    main([f"resume={tmp_path / 'moved'}", f"trainer.device={second}"])
    assert_same_run(tmp_path / "moved", tmp_path / "unbroken", tolerance=1e-4)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_one_nccl_rank_goes_on_from_a_plain_run(tmp_path, strategy):
    train_toy(tmp_path / "unbroken", *STATEFUL, CUDA)
    interrupt(tmp_path / "run", 5, *STATEFUL, CUDA)
    torchrun(1, "train.py", f"resume={tmp_path / 'run'}", f"trainer.strategy={strategy}")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken", tolerance=1e-4)
