import pytest
import timm
import torch
from torch import nn

from hydra_optim import ConfigError
from tests.selection.helpers import (
    Block,
    Parts,
    blocks,
    by_path,
    depths,
    image_trunk,
    language_model,
    selected,
    text_trunk,
    under,
)


def timm_model(name, **options):
    with torch.device("cpu" if "regnet" in name else "meta"):  # it computes its widths in torch
        return timm.create_model(name, **options)


def linears(count):
    return nn.ModuleList(nn.Linear(8, 8) for _ in range(count))


class DeclaredBackwards(Parts):
    def forward(self, x):
        return self.after(self.features(x))

    def features(self, x):
        return self.blocks(self.before(x))


class Stage(Parts):
    def __init__(self, width, count):
        super().__init__(down=nn.Linear(width // 2, width), blocks=blocks(count, width))


CASES = {
    "flat": (language_model(), {"embed": 3, "blocks.0": 2, "blocks.1": 1, "norm": 0, "head": 0}),
    "a tied head is an embedding": (language_model(1, True), {"embed": 2, "blocks": 1, "norm": 0}),
    "the rest counts even when empty": (image_trunk(), {"stem": 3, "blocks.0": 2, "blocks.1": 1}),
    "running order beats declared order": (
        DeclaredBackwards(
            after=nn.LayerNorm(8), blocks=nn.Sequential(Block()), before=linears(1)[0]
        ),
        {"before": 2, "blocks": 1, "after": 0},
    ),
    "stages": (
        Parts(stages=nn.Sequential(Stage(4, 1), Stage(8, 2))),
        {
            "stages.0.down": 4,
            "stages.0.blocks": 3,
            "stages.1.down": 2,
            "stages.1.blocks.0": 2,
            "stages.1.blocks.1": 1,
        },
    ),
    "numbered stages": (
        Parts(layer1=blocks(2, 4), layer2=blocks(1, 8), fc=nn.Linear(8, 2)),
        {"layer1.0": 3, "layer1.1": 2, "layer2": 1, "fc": 0},
    ),
    "parallel lists": (
        Parts(convs=linears(2), norms=nn.ModuleList([nn.LayerNorm(8), nn.LayerNorm(8)])),
        {"convs.0": 2, "norms.0": 2, "convs.1": 1, "norms.1": 1},
    ),
    "an MLP": (nn.Sequential(*linears(3)), {"0": 2, "1": 1, "2": 0}),
    "experts are not layers": (
        Parts(layers=nn.ModuleList([Parts(experts=blocks(2)), Parts(experts=blocks(3))])),
        {"layers.0": 2, "layers.1": 1},
    ),
    "a head's layers are not a stack": (
        Parts(blocks=blocks(1), bbox_predictor=Parts(layers=blocks(2))),
        {"blocks": 1, "bbox_predictor": 0},
    ),
    "each tower is its own stack": (
        Parts(connector=nn.Linear(8, 8), vision=image_trunk(1), text=text_trunk(2)),
        {
            "connector": 0,
            "vision.stem": 2,
            "vision.blocks": 1,
            "text.table": 3,
            "text.blocks.0": 2,
            "text.blocks.1": 1,
        },
    ),
    "a shallow tower borrows no depth": (
        Parts(text=Parts(embed=nn.Embedding(9, 8)), vision=image_trunk(1)),
        {"text": 0, "vision.stem": 2, "vision.blocks": 1},
    ),
    "a loose embedding feeds the loose stack": (
        Parts(visual=image_trunk(1), transformer=blocks(2), token_embedding=nn.Embedding(9, 8)),
        {
            "visual.stem": 2,
            "visual.blocks": 1,
            "token_embedding": 3,
            "transformer.0": 2,
            "transformer.1": 1,
        },
    ),
    "one transformer layer": (
        Parts(embed=nn.Embedding(9, 8), layer=nn.TransformerEncoderLayer(8, 2, 8)),
        {"embed": 2, "layer": 1},
    ),
}


@pytest.mark.parametrize(("model", "layers"), CASES.values(), ids=CASES)
def test_layers_above(model, layers):
    assert depths(model) == by_path(model, layers)


def test_a_timm_model_keeps_its_own_count_beside_another_stack():
    model = Parts(a=timm_model("test_vit", depth=2), b=text_trunk(1), head=nn.Linear(8, 8))
    vit = {"cls_token": 3, "pos_embed": 3, "patch_embed": 3, "blocks.0": 2, "blocks.1": 1}
    vit |= {"norm": 1, "head": 0}  # timm counts the last norm with the last block
    others = {"b.table": 2, "b.blocks": 1, "head": 0}
    assert depths(model) == by_path(model, {f"a.{k}": v for k, v in vit.items()} | others)


def test_any_model_may_bring_a_group_matcher():
    model = Parts(a=nn.Linear(2, 2), b=nn.Linear(2, 2), c=nn.Linear(2, 2))
    model.group_matcher = lambda coarse: {"stem": "^b", "blocks": "^a"}
    assert depths(model) == by_path(model, {"b": 2, "a": 1, "c": 0})
    model.group_matcher = lambda coarse: 3
    with pytest.raises(ConfigError, match="group_matcher failed"):
        depths(model)


def test_a_model_without_a_stack_is_refused():
    model = Parts(first=nn.Linear(2, 2), second=nn.Linear(2, 2))
    with pytest.raises(ConfigError, match=r"layer_decay: found no stack .* first\.weight"):
        depths(model)
    with pytest.raises(ConfigError, match="needs a stack"):
        selected(model, blocks=0)


def test_a_deep_tower_without_a_stack_is_refused_though_the_other_has_one():
    model = Parts(vision=image_trunk(), text=nn.LSTM(8, 8, num_layers=3))
    with pytest.raises(ConfigError, match=r"found no stack .* text\.weight_ih_l0"):
        depths(model)


@pytest.mark.parametrize(
    ("name", "wanted", "paths"),
    [
        ("vit_tiny_patch16_224", "-2:", ["blocks.10", "blocks.11"]),
        ("swin_tiny_patch4_window7_224", "9:11", ["layers.2.blocks.5", "layers.3.blocks.0"]),
        ("convnext_atto", "1:3", ["stages.0.blocks.1", "stages.1.blocks.0"]),
        ("resnet18", "-3:", ["layer3.1", "layer4"]),
        ("efficientnet_b0", "-2:", ["blocks.5.3", "blocks.6"]),
        ("regnetx_002", "-1", ["s4.b7"]),
        ("ghostnet_100", "-1", ["blocks.8.3"]),
        ("davit_tiny", "2", ["stages.2.blocks.0"]),
    ],
)
def test_blocks_count_through_the_stages(name, wanted, paths):
    model = timm_model(name)
    assert selected(model, blocks=wanted) == under(model, *paths)


def test_an_irregular_net_has_no_blocks_to_count():
    with pytest.raises(ConfigError, match="needs a stack"):
        selected(timm_model("inception_v3"), blocks=-1)


def test_blocks_apply_to_each_stack():
    model = Parts(vision=image_trunk(2), text=text_trunk(3))
    assert selected(model, blocks=-1) == under(model, "vision.blocks.1", "text.blocks.2")
    assert selected(model, blocks=-1, role="text") == under(model, "text.blocks.2")


def test_blocks_take_their_pieces_from_parallel_lists():
    model = CASES["parallel lists"][0]
    assert selected(model, blocks=-1) == under(model, "convs.1", "norms.1")
