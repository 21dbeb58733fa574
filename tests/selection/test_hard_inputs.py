"""Selectors that could run on and on, or that YAML may have misread."""

import pytest
import yaml
from omegaconf import OmegaConf

from hydra_optim import ConfigError, OptimWarning, resolve
from hydra_optim.selection import regex_search
from tests.helpers import ADAMW, model_of
from tests.selection.helpers import Parts, blocks, selected, under

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

DEEP = Parts(blocks=blocks(80, 1))


def slowed(model, select, **keys):
    cfg = {"optimizer": ADAMW, "group": {"r": {"select": select, "lr_mult": 0.5, **keys}}}
    return {name for name, entry in resolve(model, cfg).items() if entry.rules}


@pytest.mark.parametrize(
    "pattern",
    [r"^(\w+\.?)+lora$", "(a|aa)*x", ".*" * 12 + "x", "a?" * 45 + "a" * 45 + "x", r"(?x)(a+) +\1x"],
)
def test_a_regex_that_runs_on_is_refused(pattern, monkeypatch):
    monkeypatch.setattr(regex_search, "SECONDS", 0.2)
    with pytest.raises(ConfigError, match=r"select\.regex=.*still searching"):
        selected(model_of({"a" * 60: [2]}), regex=pattern)


def test_a_regex_that_only_looks_slow_is_answered():
    model = Parts(é=blocks(2), other=blocks(1))
    assert selected(model, regex=r"^é\.(\d+\.)+fc1") == under(model, "é.0.fc1", "é.1.fc1")


def aliases(levels, refer="*s{}", anchor="&s{} "):
    lines = [f"s0: {anchor.format(0)}{{name: blocks.0}}"]
    for level in range(1, levels + 1):
        options = ", ".join([refer.format(level - 1)] * 9)
        lines.append(f"s{level}: {anchor.format(level)}{{any: [{options}]}}")
    lines.append(f"group: {{r: {{lr_mult: 2, select: {refer.format(levels)} }}}}")
    return yaml.safe_load("\n".join(lines)) | {"optimizer": ADAMW}


def interpolations(levels):
    return OmegaConf.create(aliases(levels, "'${{s{}}}'", ""))


@pytest.mark.parametrize("config", [aliases, interpolations])
def test_a_config_that_multiplies_itself_is_refused(config):
    model = Parts(blocks=blocks(2))
    assert resolve(model, config(2))["blocks.0.fc1.weight"].rules == ["r"]
    with pytest.raises(ConfigError, match=r"group\.r\.select.*repeat over 100,000 values"):
        resolve(model, config(12))


@pytest.mark.parametrize("written", ["79", "'63'", "[70, 71]", "60"])
def test_a_high_block_index_is_that_block(written):
    value = yaml.safe_load(written)
    paths = [f"blocks.{index}" for index in (value if isinstance(value, list) else [value])]
    assert slowed(DEEP, {"blocks": value}) == under(DEEP, *paths)


def test_an_index_that_may_be_a_slice_is_warned_of():
    with pytest.warns(OptimWarning, match="taken as block 63.*'63' or '1:3'") as caught:
        assert slowed(DEEP, yaml.safe_load("blocks: 1:3")) == under(DEEP, "blocks.63")
    assert len(caught) == 1


def test_a_slice_read_as_a_block_that_is_not_there_is_refused_even_if_optional():
    with pytest.raises(ConfigError, match=r"blocks=124: .*'2:4'"):
        slowed(DEEP, yaml.safe_load("blocks: [0, 2:4]"), optional=True)
