"""Whatever the unfused class gets right or refuses on a model that changes, so do we."""

import contextlib

import pytest

from tests.optimizers.changing import CLASSES, STAGES, ChangingRun, Refused
from tests.optimizers.muon_cases import iterating_in_fp32

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

STAGE_SETS = [(), *((stage,) for stage in STAGES), tuple(STAGES), ("clip", "lookahead", "average")]


@pytest.mark.parametrize(
    ("kernels", "seeds"),
    [
        ("auto", range(3)),
        ("torch", range(3, 4)),
        pytest.param("auto", range(4, 24), marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.parametrize("stages", STAGE_SETS, ids="+".join)
@pytest.mark.parametrize("name", CLASSES)
@iterating_in_fp32()
def test_a_changing_model_trains_as_under_the_unfused_class(
    name, stages, kernels, seeds, monkeypatch
):
    monkeypatch.setenv("HYDRA_OPTIM_KERNELS", kernels)
    for seed in seeds:
        run = ChangingRun(name, stages, seed)
        with contextlib.suppress(Refused):
            for _ in range(10):
                run.change()
                run.step()
