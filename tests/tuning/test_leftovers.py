"""Each call of an objective starts with the memory that the first one had."""

import gc
import traceback
import warnings
import weakref
from dataclasses import dataclass

import pytest

import hydra_optim

CFG = {"optimizer": {"lr": 0.1}}


class Model:
    def __init__(self):
        self.cycle = self


@dataclass(frozen=True)
class FrozenError(Exception):
    pass


def finishes(model):
    return 1.0


def grows_old(model):
    gc.collect()
    return 1.0


def raises_in_a_closure(model):
    return (lambda: 1 / (model is None))()


def lacks_an_attribute(model):
    return model.head


def raises_from_another_error(model):
    try:
        return model.head
    except AttributeError as error:
        raise FrozenError from error


def raises_a_group(model):
    errors = []
    try:
        return raises_in_a_closure(model)
    except ZeroDivisionError as error:
        errors.append(error)
    raise ExceptionGroup("in workers", errors)


@pytest.mark.parametrize(
    "first_run",
    [
        *(finishes, grows_old, raises_in_a_closure),
        *(lacks_an_attribute, raises_from_another_error, raises_a_group),
    ],
)
def test_a_runs_model_is_gone_before_the_next(first_run):
    models, survivors = [], []

    def objective(cfg):
        survivors.extend(ref for ref in models if ref() is not None)
        models.append(weakref.ref(model := Model()))
        return first_run(model) if len(models) == 1 else cfg["optimizer"]["lr"]

    gc.disable()
    try:
        with warnings.catch_warnings(action="ignore", category=hydra_optim.OptimWarning):
            hydra_optim.tune(objective, CFG, budget=3, keys=["optimizer.lr"])
        assert len(models) == 3 and not survivors and models[-1]() is None
    finally:
        gc.enable()


def test_an_error_still_says_where_it_arose_and_the_callers_own_is_untouched():
    try:
        raise KeyError("the caller's")
    except KeyError as outer:
        with pytest.raises(ZeroDivisionError) as caught:
            hydra_optim.tune(raises_in_a_closure, CFG, keys=["optimizer.lr"])
        assert outer.__traceback__ is not None
    assert "in raises_in_a_closure" in "".join(traceback.format_exception(caught.value))
