import pytest
import timm.optim
import torch

from hydra_optim.planning.traits import Traits, algorithm, traits_of


def test_a_subclass_keeps_its_bases_limits():
    class Mine(timm.optim.AdamP):
        pass

    assert traits_of(Mine).needs_whole_tensors
    assert traits_of(torch.optim.Adadelta) == Traits()


def test_a_subclass_is_not_taken_to_have_its_bases_step():
    class Mine(torch.optim.AdamW):
        pass

    assert (traits_of(torch.optim.AdamW).kernel, traits_of(Mine).kernel) == ("adam", None)
    assert algorithm(Mine([torch.ones(1)])) == "tests.Mine"


@pytest.mark.parametrize(
    ("cls", "name"),
    [
        (torch.optim.Adam, "Adam"),
        (torch.optim.AdamW, "AdamW"),
        (torch.optim.SGD, "SGD"),
        (timm.optim.Lamb, "timm.Lamb"),
    ],
)
def test_the_names_that_checkpoints_store(cls, name):
    assert algorithm(cls([torch.ones(1)])) == name
