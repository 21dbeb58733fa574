import math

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
