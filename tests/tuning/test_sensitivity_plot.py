import math
import sys

import numpy as np
import pytest

from hydra_optim import tune
from tests.training.reports.conftest import drawn as drawn
from tests.tuning.landscapes import config, own_lrs

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_the_lr_that_matters_has_the_steep_panel(tmp_path, drawn, mode, sign):
    def objective(cfg):
        lrs = own_lrs(cfg)
        return math.nan if lrs["text"] > 2e-4 else sign * math.log10(lrs["vision"] / 1e-3) ** 2

    tune(objective, config(), mode=mode, folder=tmp_path)
    base, vision, _ = (axes.lines[0].get_xydata() for axes in drawn[0].axes)
    assert np.ptp(vision[:, 1]) > 5 * np.ptp(base[:, 1])
    assert vision[np.argmin(sign * vision[:, 1]), 0] == pytest.approx(1e-3, rel=0.5)
    assert "diverged or failed" in [text.get_text() for text in drawn[0].legends[0].get_texts()]


@pytest.mark.slow
def test_each_kind_of_axis_reads_in_its_own_unit(tmp_path, drawn):
    def objective(cfg):
        return sys.float_info.max if cfg["k"] > 15 else math.log10((1 - cfg["beta2"]) / 0.01) ** 2

    cfg = {"beta2": 0.999, "warmup": "5%", "k": 6}
    tune(objective, cfg, keys=list(cfg), bounds={"warmup": ("4%", "8%")}, folder=tmp_path)
    beta, warmup, _ = drawn[0].axes
    x, y = beta.lines[0].get_xydata().T
    assert x[y.argmin()] == pytest.approx(0.01, rel=0.5)
    assert beta.xaxis_inverted() and beta.xaxis.get_major_formatter()(0.01) == "0.99"
    assert warmup.get_xlabel() == "warmup, in %"
    assert [line.get_xdata()[0] for line in warmup.lines if line.get_label() == "bound"] == [4, 8]
