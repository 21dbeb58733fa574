import pytest

import hydra_optim
from hydra_optim import ConfigError
from tests.helpers import ADAMW, SGD, model_of, unit_step

RULES = {
    "all": {"select": "all", "weight_decay": 1e-3, "independent_decay": True},
    "slow": {"select": {"name": "b"}, "lr_mult": 0.1},
    "as_usual": {"select": {"name": "c"}, "independent_decay": False},
}


@pytest.mark.parametrize("lr", [1e-2, 0.5])
def test_a_weight_loses_the_same_share_at_any_lr(lr):
    model = model_of({"a": [1], "b": [1], "c": [1]}).double()
    cfg = {"optimizer": ADAMW | {"lr": lr}, "group": RULES}
    unit_step(model, hydra_optim.build_optimizer(model, cfg), gradient=0)
    assert [1 - weight.item() for weight in model.parameters()] == pytest.approx(
        [1e-3, 1e-3, 1e-3 * lr]
    )
    assert "group.all: independent_decay, 1 / lr" in hydra_optim.resolve(model, cfg).explain("b")


@pytest.mark.parametrize(
    ("optimizer", "decay", "message"),
    [
        (SGD | {"momentum": 0.9}, 1e-3, "decay of SGD is not decoupled"),
        ({"_target_": "torch.optim.Adam"}, 1e-3, "decay of Adam is not decoupled"),
        (ADAMW, 1, "the share that a weight loses in one step"),
    ],
)
def test_what_cannot_be_a_share_is_refused(optimizer, decay, message):
    rule = RULES["all"] | {"weight_decay": decay}
    with pytest.raises(ConfigError, match=rf"group.all.independent_decay=true.*{message}"):
        hydra_optim.resolve(model_of({"a": [1]}), {"optimizer": optimizer, "group": {"all": rule}})
