import json
import math

import pytest

from hydra_optim.config.errors import ConfigError
from hydra_optim.training.runs.results import read_result, write_result


def test_a_diverged_result_is_strict_json_with_every_promised_key(tmp_path):
    write_result(tmp_path, "diverged", 7, val_loss=math.nan, seconds=1.5)
    assert json.loads((tmp_path / "result.json").read_text(), parse_constant=pytest.fail) == {
        "format": 1,
        "status": "diverged",
        "steps": 7,
        "val_loss": None,
        "val_accuracy": None,
        "seconds": 1.5,
    }


def test_an_absent_or_cut_result_is_none(tmp_path):
    assert read_result(tmp_path) is None
    (tmp_path / "result.json").write_text('{"format": 1, "sta')
    assert read_result(tmp_path) is None


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "result.json").write_text('{"format": 2}')
    with pytest.raises(ConfigError, match="Upgrade"):
        read_result(tmp_path)
