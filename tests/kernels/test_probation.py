"""`auto` on a GPU takes Triton only where it has passed its check.

The CPU plays the GPU here. In the quick tests, our C kernels are a stand-in for Triton.
"""

import datetime
import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

from hydra_optim import OptimWarning
from hydra_optim.kernels import Column, agreement, choice, cpu, probation, reference, table
from tests.helpers import ROOT, Net, assert_identical, build, model_of, train, unit_step
from tests.kernels.cases import ALGORITHMS, Case

pytestmark = [
    pytest.mark.filterwarnings("error::hydra_optim.OptimWarning"),
    pytest.mark.skipif(not cpu.LIBRARY.exists(), reason="needs the C kernels"),
]

BF16 = torch.bfloat16
ALL_STAGES = ("grad_clip.norm=0.1", "lookahead.k=2", "weight_average.decay=0.9")


def play_gpu(monkeypatch, kernels=None):
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    monkeypatch.setattr(choice, "GPU", "cpu")
    monkeypatch.setattr(choice, "_decide", choice._decide.__wrapped__)
    monkeypatch.setattr(probation, "_verdicts", {})
    monkeypatch.setattr(probation, "_warned", set())
    if kernels is not None:
        monkeypatch.setattr(probation, "triton_kernels", lambda: kernels)


def trained(*overrides, dtype=BF16):
    model, optimizer = build(*overrides, model=Net().to(dtype))
    train(model, optimizer, range(4))
    return model


def on_the_reference(monkeypatch, *overrides):
    with monkeypatch.context() as patch:
        patch.setenv(choice.VARIABLE, "torch")
        return trained(*overrides)


class Counted(cpu.CKernels):
    shapes = None

    def run(self, kind, factors=None):
        self.shapes.update(tuple(weight.shape) for weight in self.work.params)
        return super().run(kind, factors)


@pytest.mark.parametrize(
    ("dtype", "overrides", "is_taken"),
    [
        (BF16, (), True),
        (torch.float16, ("optimizer=sgd", *ALL_STAGES), True),
        (BF16, ("optimizer=fusedlamb", "weight_rounding=master", *ALL_STAGES), True),
        (BF16, ("weight_rounding=nearest",), False),
        (torch.float32, ALL_STAGES, False),
        (torch.float32, ("optimizer=fusedlamb",), False),
    ],
)
def test_it_takes_what_the_reference_would_and_no_more(dtype, overrides, is_taken, monkeypatch):
    play_gpu(monkeypatch, Counted)
    monkeypatch.setattr(Counted, "shapes", set())
    trained(*overrides, dtype=dtype)
    assert ((16, 16) in Counted.shapes) == is_taken
    assert bool(probation._verdicts) == is_taken


def test_the_check_changes_no_state_and_no_generator(monkeypatch):
    expected = trained(*ALL_STAGES)
    generator = torch.get_rng_state()
    play_gpu(monkeypatch, cpu.CKernels)
    model = trained(*ALL_STAGES)
    assert torch.equal(torch.get_rng_state(), generator)
    # The norm is torch's on a GPU, and may differ from that of C in its last bit.
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16])
@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "finish"])
def test_right_kernels_pass_in_every_variant(algorithm, dtype, monkeypatch):
    play_gpu(monkeypatch, cpu.CKernels)
    for seed in range(4):
        Case(algorithm, seed, dtype, "cpu", [(9,)]).run(skip=[None, 0.0][seed % 2])
    assert all(probation._verdicts.values())


def spoilt(spoil):
    class Spoilt(cpu.CKernels):
        def __init__(self, work, addresses):
            spoil(addresses.rows)
            super().__init__(work, addresses)

    return Spoilt


def wrong_values(rows):
    rows.view("float64")[:, table.LR] *= 1.05


def past_the_end(rows):
    rows[:, table.SIZE] += 1


def no_tail(rows):
    rows[:, table.SIZE] -= rows[:, table.SIZE] % 2048 > 0


def assumed_alignment(rows):
    rows[:, Column.GRAD] &= ~15


def channels_last_ignored(rows):
    rows[:, [table.CHANNELS, table.PLACES]] = 1


def failed_compile(rows):
    raise RuntimeError("ptxas fatal: unknown GPU\nand many more lines")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (wrong_values, "adam gave wrong values"),
        (past_the_end, "adam wrote outside a tensor"),
        (no_tail, "adam gave wrong values"),
        (assumed_alignment, "adam gave wrong values"),
        (channels_last_ignored, "adam gave wrong values"),
        (failed_compile, r"RuntimeError: ptxas fatal: unknown GPU\)"),
    ],
)
def test_a_broken_kernel_is_caught_and_the_reference_takes_over(spoil, cause, monkeypatch):
    expected = on_the_reference(monkeypatch, "lookahead.k=2")
    play_gpu(monkeypatch, spoilt(spoil))
    with pytest.warns(OptimWarning, match=f"{cause}.*400 bytes.*KERNELS=torch") as caught:
        assert_identical(trained("lookahead.k=2"), expected)
    assert len(caught) == 1


def test_a_kernel_that_does_not_skip_is_caught(monkeypatch):
    class NeverSkips(cpu.CKernels):
        def run(self, kind, factors=None):
            self.work.extras.skip.zero_()
            return super().run(kind, factors)

    play_gpu(monkeypatch, NeverSkips)
    with pytest.warns(OptimWarning, match="in a skipped step"):
        Case("sgd", 0, BF16, "cpu", [(9,)]).run(skip=0.0)


def test_wrong_norms_are_caught(monkeypatch):
    class Off(cpu.CKernels):
        def run(self, kind, factors=None):
            return 1.001 * super().run(kind, factors)

    play_gpu(monkeypatch, Off)
    with pytest.warns(OptimWarning, match="lamb_moments gave wrong norms"):
        trained("optimizer=fusedlamb")


@pytest.mark.parametrize("version", [None, "3.3.1"])
def test_a_missing_or_old_triton_warns_only_those_who_need_it(version, monkeypatch):
    build()  # torch looks for Triton as it makes its first optimizer
    expected = on_the_reference(monkeypatch)
    play_gpu(monkeypatch)
    monkeypatch.setitem(
        sys.modules, "triton", version and type("old", (), {"__version__": version})
    )
    trained(*ALL_STAGES, dtype=torch.float32)
    with pytest.warns(OptimWarning, match="3.3.1 is too old" if version else "triton") as caught:
        assert_identical(trained(), expected)
        trained("weight_rounding=master")
    assert len(caught) == 1


def test_opting_out_is_quiet(monkeypatch):
    play_gpu(monkeypatch, spoilt(failed_compile))
    monkeypatch.setenv(choice.VARIABLE, "torch")
    trained()
    assert not probation._verdicts


@pytest.mark.parametrize(("count", "warns"), [(1, False), (9, True)])
def test_many_tensors_that_triton_cannot_take_get_a_warning(count, warns, monkeypatch):
    play_gpu(monkeypatch, cpu.CKernels)
    model = model_of({f"w{index}": [2] for index in range(count)}).double()
    _, optimizer = build("optimizer=fusedlamb", "group=none", model=model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            unit_step(model, optimizer)
    assert ["Triton cannot take 9" in str(each.message) for each in caught] == [True] * warns


def vote(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    with pytest.MonkeyPatch.context() as monkeypatch:
        expected, ran, buckets = on_the_reference(monkeypatch), [], reference.buckets
        play_gpu(monkeypatch, spoilt(wrong_values) if rank else cpu.CKernels)
        model, optimizer = build(model=Net().to(BF16))
        with pytest.warns(OptimWarning, match="wrong values" if rank else "on another rank"):
            train(model, optimizer, [0])
        monkeypatch.setattr(reference, "buckets", lambda *a: ran.append(1) or buckets(*a))
        train(model, optimizer, range(1, 4))
        assert len(ran) == 3
        assert_identical(model, expected)

        assert agreement.all_agree("both", True)
        if rank == 0:  # alone, as with an optimizer that only it has
            monkeypatch.setattr(agreement, "PATIENCE", datetime.timedelta(seconds=1))
            trained("optimizer=sgd")
        dist.barrier()
        if rank == 1:
            with pytest.raises(RuntimeError, match="other ranks already use it"):
                trained("optimizer=sgd")
    dist.destroy_process_group()


@pytest.mark.slow
def test_all_ranks_fall_back_if_one_does(tmp_path):
    torch.multiprocessing.spawn(vote, (tmp_path,), nprocs=2)


interpreted = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="runs in the interpreter's process"
)


@interpreted
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(
    "overrides",
    [
        ALL_STAGES,
        ("weight_rounding=master", *ALL_STAGES),
        *((f"optimizer={name}",) for name in ("sgd", "lion", "fusedlamb", "fusednovograd")),
    ],
)
def test_interpreted_triton_passes(overrides, dtype, monkeypatch):
    play_gpu(monkeypatch)
    trained(*overrides, dtype=dtype)
    assert len(probation._verdicts) > 1 and all(probation._verdicts.values())


@interpreted
@pytest.mark.parametrize("fault", ["wrong values", "wrote outside", "NameError"])
def test_interpreted_triton_is_caught_when_its_source_is_broken(fault, monkeypatch, tmp_path):
    from hydra_optim.kernels import gpu

    old, new = {
        "wrong values": ("r.keep * param", "param"),
        "wrote outside": ("lanes < left", "lanes <= left"),
        "NameError": ("def _adam_direction(", "def _renamed("),
    }[fault]
    source = (ROOT / "hydra_optim/kernels/triton_passes.py").read_text(encoding="utf-8")
    assert old in source
    name = f"broken_{fault.split()[0]}"
    (tmp_path / f"{name}.py").write_text(source.replace(old, new), encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(gpu, "triton_passes", __import__(name))
    expected = on_the_reference(monkeypatch)
    play_gpu(monkeypatch)
    with pytest.warns(OptimWarning, match=fault):
        assert_identical(trained(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16])
@pytest.mark.parametrize("algorithm", [*ALGORITHMS, "finish"])
def test_triton_passes_its_check_on_this_gpu(algorithm, dtype, monkeypatch):
    pytest.importorskip("triton", minversion="3.4")
    monkeypatch.delenv(choice.VARIABLE, raising=False)
    monkeypatch.setattr(probation, "_verdicts", {})
    Case(algorithm, 1, dtype, "cuda").check()
    assert all(probation._verdicts.values())
