import math
import sys

import pytest

from hydra_optim.config.errors import ConfigError
from hydra_optim.training.reports.metrics import MetricsLog, read_metrics


def logged(folder, steps, **options):
    log = MetricsLog(folder, **options)
    for step in steps:
        log.write(step, {"train_loss": step / 4})
    return log


def test_rows_reach_the_file_at_once_and_late_columns_are_added(tmp_path):
    log = MetricsLog(tmp_path)
    log.write(1, {"lr/a,b": 1e-5, "train_loss": -2})
    log.write(2, {"train_loss": 1, "val_loss": 3})
    log.write(3, {"train_loss": 0.5})
    assert (tmp_path / "metrics.csv").read_text().splitlines() == [
        'step,train_loss,val_loss,"lr/a,b"',
        "1,-2.0,,1e-05",
        "2,1.0,3.0,",
        "3,0.5,,",
    ]


def test_odd_group_names_and_values_come_back(tmp_path):
    row = {'lr/="视觉"\n;': math.inf}
    MetricsLog(tmp_path).write(1, row)
    assert read_metrics(tmp_path) == [{"step": 1, **row}]


def test_a_resume_after_a_kill_at_any_byte_gives_the_unbroken_file(tmp_path):
    path = tmp_path / "metrics.csv"
    logged(tmp_path, [10, 20, 100, 110])
    whole = path.read_bytes()
    for end in range(whole.index(b"100,"), len(whole) + 1):
        path.write_bytes(whole[:end])
        logged(tmp_path, [100, 110], resume_step=20)
        assert path.read_bytes() == whole


def test_a_fresh_run_keeps_no_old_rows(tmp_path):
    logged(tmp_path, [0, 4])
    logged(tmp_path, [8])
    assert read_metrics(tmp_path) == [{"step": 8, "train_loss": 2}]


def test_a_file_saved_by_a_spreadsheet_is_read_or_named_and_kept(tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_bytes("\ufeffstep,train_loss\r\n4,1E-3\r\n,\r\n".encode())
    assert read_metrics(tmp_path) == [{"step": 4, "train_loss": 0.001}]
    path.write_bytes(b"step;train_loss\n4;0,5\n")
    with pytest.raises(ConfigError, match=r"metrics\.csv is not as the trainer wrote it"):
        MetricsLog(tmp_path, resume_step=4)
    assert path.read_bytes() == b"step;train_loss\n4;0,5\n"


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logged(tmp_path, [4, 8, 12], tensorboard=True).close()
    logged(tmp_path, [8, 16], resume_step=4, tensorboard=True).close()
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train_loss")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(4, 1), (8, 2), (16, 4)]


def test_missing_tensorboard_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(ConfigError, match="pip install tensorboard"):
        MetricsLog(tmp_path, tensorboard=True)
    assert not list(tmp_path.iterdir())
