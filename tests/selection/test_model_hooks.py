import math

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from hydra_optim import ConfigError
from tests.selection.helpers import Block, Parts, matcher, selected, under


def nested(hook):
    """A hook on `inner`, beside a twin without one."""
    model = Parts(inner=Block(), twin=Block())
    model.inner.hook = lambda: hook(model.inner)
    return model


@pytest.mark.parametrize(
    "hook",
    [
        lambda block: block.fc1.parameters(),
        lambda block: block.fc1.named_parameters(),
        lambda block: dict(block.fc1.named_parameters()),
        lambda block: [block.fc1],
        lambda block: {"fc1.weight", "fc1.bias", "absent"},
        lambda block: "fc1",
        lambda block: ["f?1.*"],
    ],
)
def test_from_model_takes_parameters_pairs_modules_and_relative_names(hook):
    model = nested(hook)
    assert selected(model, from_model="hook") == under(model, "inner.fc1")


def test_keywords_are_substrings_of_names_within_the_module():
    model = nested(lambda block: {"c2", "inner"})
    assert selected(model, keywords_from_model="hook") == under(model, "inner.fc2")


def test_an_attribute_serves_as_well_as_a_method():
    model = Parts(a=Block(), special=["a.norm"], scale=nn.Parameter(torch.ones(())))
    assert selected(model, from_model=["special", "scale"]) == under(model, "a.norm", "scale")


def test_an_absent_or_silent_hook_gives_nothing():
    assert selected(nested(lambda block: None), from_model=["hook", "absent"]) == set()


def test_a_wrapper_that_forwards_attributes_does_not_shift_the_names():
    class Forwarding(Parts):
        def __getattr__(self, name):
            return self._modules.get(name) or getattr(self._modules["inner"], name)

    model = nested(lambda block: ["fc1"])
    wrapper = Parts(inner=model.inner, fc1=nn.Linear(2, 2))
    wrapper.__class__ = Forwarding
    assert selected(wrapper, from_model="hook") == {"inner.fc1.weight", "inner.fc1.bias"}


def test_a_hook_may_report_names_with_wrappers_in_them():
    model = nested(lambda block: [name for name, _ in block.named_parameters() if "fc1" in name])
    model.inner.fc1 = checkpoint_wrapper(model.inner.fc1)
    assert selected(model, from_model="hook") == {"inner.fc1.weight", "inner.fc1.bias"}


@pytest.mark.parametrize(
    ("key", "hook", "message"),
    [
        ("from_model", lambda block: 1 / 0, r"model\.inner\.hook raised ZeroDivisionError"),
        ("from_model", lambda block: (1 / 0 for _ in "x"), "raised ZeroDivisionError"),
        ("from_model", lambda block: map(int, "x"), "raised ValueError"),
        ("from_model", lambda block: 3, "gave 3; expected"),
        ("from_model", lambda block: [block.fc1.weight.data], "gave a tensor"),
        ("keywords_from_model", lambda block: [block.fc1.weight], "expected substrings"),
    ],
)
def test_a_hook_that_fails_or_talks_nonsense_is_a_config_error(key, hook, message):
    with pytest.raises(ConfigError, match=message):
        selected(nested(hook), **{key: "hook"})


def test_torchs_own_methods_are_never_called():
    model = Block()
    with pytest.raises(ConfigError, match=r"belongs to torch\.nn\.Module"):
        selected(model, from_model="half")
    assert model.fc1.weight.dtype == torch.float32


def test_factors_come_with_their_parameters():
    asked = matcher(nested(lambda block: {"fc1": 0.5, "norm.bias": 2}))
    assert asked.factors_from_model("hook", "k") == [("fc1", 0.5, {2, 3}), ("norm.bias", 2.0, {1})]
    assert asked.factors_from_model("absent", "k") == []


def test_a_table_that_a_parent_repeats_counts_once():
    model = nested(lambda block: {"fc1": 0.5})
    model.hook = model.inner.hook
    assert matcher(model).factors_from_model("hook", "k") == [("fc1", 0.5, {2, 3, 8, 9})]


@pytest.mark.parametrize(
    "table", [["fc1"], {"fc1": -1}, {"fc1": math.nan}, {"fc1": True}, {"fc1": "x"}, {1: 1}], ids=str
)
def test_a_bad_table_of_factors_is_refused(table):
    with pytest.raises(ConfigError, match=r"k: model\.inner\.hook gave"):
        matcher(nested(lambda block: table)).factors_from_model("hook", "k")
