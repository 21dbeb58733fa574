"""Roles on hand-built models. test_survey.py has those of timm and transformers."""

import pytest
import timm
import torch
from torch import nn

from hydra_optim import ConfigError
from tests.selection.helpers import (
    Block,
    Parts,
    blocks,
    image_trunk,
    language_model,
    match,
    matcher,
    selected,
    text_trunk,
    under,
)


def tensor(*shape):
    return nn.Parameter(torch.zeros(shape))


def linear(inputs=8, outputs=8):
    return nn.Linear(inputs, outputs, bias=False)


class ScaleNorm(Parts):
    pass


class NormMlpHead(Parts):
    pass


ZOO = Parts(
    cls_token=tensor(1, 1, 8),
    pos_embed=tensor(1, 4, 8),
    logit_scale=tensor(),
    patch=nn.Conv2d(3, 8, 2, bias=False),
    wte=nn.Embedding(20, 8),
    wpe=nn.Embedding(4, 8),
    attn=nn.MultiheadAttention(8, 2),
    window=Parts(
        relative_position_bias_table=tensor(9, 2), q_bias=tensor(8), gamma=tensor(8, 1, 1)
    ),
    custom=ScaleNorm(g=tensor(8)),
    ln_f=Parts(g=tensor(8)),
    spatial=nn.LayerNorm((2, 2)),
    rms=nn.RMSNorm(8),
    neck=NormMlpHead(dense=linear()),
    depthwise=nn.Conv2d(8, 8, 3, groups=8, bias=False),
    conv=nn.Conv2d(8, 8, 3, bias=False),
    moe=Parts(gate=linear(8, 4), experts=Parts(up_proj=tensor(4, 8, 8))),
    mlp=Parts(gate=linear()),
    lm_head=linear(8, 20),
)
BIASES = ["attn.in_proj_bias", "attn.out_proj.bias", "window.q_bias", "spatial.bias"]
NORMS = ["custom", "ln_f", "spatial", "rms"]
POSITIONS = ["cls_token", "pos_embed", "wpe", "window.relative_position_bias_table"]
HIDDEN = ["attn.in_proj_weight", "attn.out_proj.weight", "neck", "conv", "moe.experts", "mlp"]


@pytest.mark.parametrize(
    ("role", "paths"),
    [
        ("bias", BIASES),
        ("norm", NORMS),
        ("embedding", [*POSITIONS, "wte"]),
        ("head", ["lm_head"]),
        ("no_decay", [*BIASES, *NORMS, *POSITIONS, "logit_scale", "window.gamma"]),
        ("hidden_matrix", HIDDEN),
        ("adapter", []),
    ],
)
def test_each_kind_of_tensor_has_its_role(role, paths):
    assert selected(ZOO, role=role) == under(ZOO, *paths)


def test_no_decay_adds_what_any_submodule_asks_for():
    inner = Parts(a=linear(), b=linear(), c=linear())
    inner.no_weight_decay = lambda: {"a.weight"}
    inner.no_weight_decay_keywords = lambda: {"b."}
    model = Parts(inner=inner, a=linear())
    assert selected(model, role="no_decay") == {"inner.a.weight", "inner.b.weight"}


@pytest.mark.parametrize(
    ("mark", "value", "is_exempt"),
    [
        ("_no_weight_decay", True, True),
        ("no_wd", True, True),
        ("skip_weight_decay", 1, True),
        ("weight_decay", 0.0, True),
        ("_optim", {"lr": 0.1, "weight_decay": 0}, True),
        ("optim_overrides", {"optimizer": {"weight_decay": 0.0}}, True),
        ("_no_weight_decay", False, False),
        ("_optim", {"weight_decay": 0.1}, False),
        ("_optim", {"weight_decay": None}, False),
        ("lr_decay", 0, False),
        ("_no_reinit", True, False),
    ],
)
def test_no_decay_follows_a_mark_on_the_parameter(mark, value, is_exempt):
    model = Parts(a=linear(), b=linear())
    setattr(model.a.weight, mark, value)
    assert selected(model, role="no_decay") == ({"a.weight"} if is_exempt else set())


def test_a_tied_embedding_is_no_hidden_matrix_by_any_name():
    model = Parts(embed=nn.Embedding(8, 8), middle=linear(), other=linear(), head=linear())
    model.middle.weight = model.embed.weight
    assert selected(model, role="hidden_matrix") == {"other.weight"}


def test_only_the_first_matrix_of_an_rnn_reads_the_input_and_its_last_is_no_head():
    model = nn.Sequential(nn.GRU(4, 8, num_layers=2, bias=False))
    assert selected(model, role="input_layer") == {"0.weight_ih_l0"}
    assert selected(model, role="head") == set()


class Attending(Parts):
    def forward(self, x, text):
        return x + self.up(x) * self.key(text)


class Guided(Parts):
    def forward(self, x, text):
        x = self.first(x)
        for block in self.blocks:
            x = block(x, text)
        return self.patch_embed(x)


def test_what_reads_the_input_in_every_block_or_embeds_patches_late_is_no_input_layer():
    each = (Attending(up=linear(), key=linear()) for _ in range(2))
    model = Guided(first=linear(), blocks=nn.ModuleList(each), patch_embed=linear())
    assert selected(model, role="input_layer") == {"first.weight"}


def test_an_mlp_that_computes_position_biases_does_not_decay():
    model = Parts(cpb_mlp=nn.Sequential(linear(2, 8), linear(8, 2)), qkv=linear())
    assert selected(model, role="no_decay") == under(model, "cpb_mlp")


def test_a_table_of_queries_is_no_text():
    decoder = Parts(query_embed=nn.Embedding(9, 8), blocks=blocks(2))
    assert selected(Parts(trunk=image_trunk(), decoder=decoder), role="text") == set()


def test_adapters_are_found_by_name():
    model = Parts(
        q=Parts(base=linear(), lora_A=tensor(2, 8)), adapter_mlp=Block(), adaptive=linear()
    )
    assert selected(model, role="adapter") == under(model, "q.lora_A", "adapter_mlp")


class HeadDeclaredFirst(Parts):
    def forward(self, x):
        return self.out(self.hidden(x))


def resnet(**options):
    with torch.device("meta"):
        return timm.create_model("test_resnet", **options)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


@pytest.mark.parametrize(
    ("model", "paths"),
    [
        (language_model(), ["head"]),
        (mlp(), ["2"]),
        (Parts(net=mlp()), ["net.2"]),
        (Parts(model=language_model()), ["model.head"]),
        (Parts(conv=nn.Conv2d(1, 8, 3), fc1=linear(8, 4), fc2=linear(4, 2)), ["fc2"]),
        (HeadDeclaredFirst(out=linear(8, 2), hidden=linear()), ["out"]),
        (Parts(body=linear(), policy=linear(8, 4), value=linear(8, 1)), ["policy", "value"]),
        (resnet(), ["fc"]),
        (Parts(model=resnet()), ["model.fc"]),
        (Parts(backbone=resnet(), probe=linear()), ["probe"]),
        (Parts(vision=resnet(), text=text_trunk(), connector=linear()), ["connector"]),
        (Parts(vision=resnet(), text=text_trunk(), proj=linear(), head=linear()), ["head"]),
        (Parts(vision=resnet(), text=text_trunk()), []),
        (resnet(num_classes=0), []),
        (text_trunk(), []),
        (text_trunk(1), []),
    ],
)
def test_head(model, paths):
    assert selected(model, role="head") == under(model, *paths)


def test_an_accessor_that_fails_is_a_config_error():
    class Broken(type(resnet())):
        def get_classifier(self):
            raise KeyError("fc")

    model = resnet()
    model.__class__ = Broken
    with pytest.raises(ConfigError, match=r"get_classifier raised KeyError.*roles\.head"):
        match(model, role="head")


def open_clip():
    return Parts(
        positional_embedding=tensor(4, 8),
        logit_scale=tensor(),
        visual=image_trunk(),
        transformer=Parts(resblocks=blocks(2)),
        token_embedding=nn.Embedding(20, 8),
        ln_final=nn.LayerNorm(8),
    )


@pytest.mark.parametrize(
    ("model", "vision", "text"),
    [
        (language_model(), [], ["embed", "blocks", "norm"]),
        (Parts(trunk=image_trunk(), head=linear()), ["trunk"], []),
        (Parts(model_vision=linear(), model_text=linear()), ["model_vision"], ["model_text"]),
        (
            Parts(image_encoder=Block(), text_encoder=Block(), text_projection=linear()),
            ["image_encoder"],
            ["text_encoder"],
        ),
        (Parts(a=image_trunk(), b=text_trunk(), fuse=linear()), ["a"], ["b"]),
        (Parts(a=resnet(), b=resnet(), c=text_trunk()), ["a", "b"], ["c"]),
        (
            Parts(backbone=Parts(body=Block()), language_backbone=Parts(body=Block()), rpn=Block()),
            ["backbone"],
            ["language_backbone"],
        ),
        (
            open_clip(),
            ["visual"],
            ["positional_embedding", "transformer", "token_embedding", "ln_final"],
        ),
        (
            Parts(backbone=image_trunk(), query_embed=nn.Embedding(9, 8), d=blocks(2)),
            ["backbone"],
            [],
        ),
        (Parts(embed=nn.Embedding(9, 8), conv=nn.Conv2d(1, 4, (3, 8))), [], ["embed"]),
        (
            Parts(visual=image_trunk(), word_embed=nn.Embedding(9, 8), text_encoder=blocks(2)),
            ["visual"],
            ["word_embed", "text_encoder"],
        ),
        (mlp(), [], []),
    ],
)
def test_towers(model, vision, text):
    assert selected(model, role="vision") == under(model, *vision)
    assert selected(model, role="text") == under(model, *text)


@pytest.mark.parametrize("role", ["vision", "text"])
def test_one_stream_for_both_modalities_is_refused(role):
    model = Parts(patch=nn.Conv2d(3, 8, 2), word_embedding=nn.Embedding(20, 8), blocks=blocks(2))
    with pytest.raises(ConfigError, match=rf"\+roles\.{role}\.name="):
        match(model, role=role)


def test_a_tensor_that_both_towers_share_is_a_partial_tie():
    model = Parts(vision=Parts(a=linear()), text=Parts(b=linear()))
    model.text.b.weight = model.vision.a.weight
    assert match(model, role="vision").partial_ties == {0: ["text.b.weight"]}


def test_a_users_role_replaces_the_built_in_one_everywhere():
    model = language_model()
    roles = {"head": {"name": "blocks.1"}, "norm": {"name": "embed"}}
    assert selected(model, roles, role="text") == under(model, "embed", "blocks.0", "norm", "head")
    assert "embed.weight" in selected(model, roles, role="no_decay")
    hidden = {"blocks.0.fc1.weight", "blocks.0.fc2.weight", "head.weight"}
    assert selected(model, roles, role="hidden_matrix") == hidden


def test_a_new_role_may_build_on_others():
    model = language_model()
    roles = {"ends": {"role": ["head", "top"]}, "top": {"blocks": -1}}
    assert selected(model, roles, role="ends") == under(model, "head", "blocks.1")


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"vision": {"role": "vision"}}, "vision -> vision"),
        ({"a": {"any": [{"role": "b"}]}, "b": {"exclude": {"role": "a"}}}, "a -> b -> a"),
        ({"head": {"exclude": {"role": "text"}}}, "head -> text -> head"),
        ({"a": {"role": "haed"}}, r"roles\.a\.role: .*Did you mean 'head'"),
        ({f"r{n}": {"role": f"r{n + 1}"} for n in range(2000)}, "more than 12 roles"),
    ],
)
def test_bad_roles_are_refused_before_any_rule_uses_them(roles, message):
    with pytest.raises(ConfigError, match=message):
        matcher(language_model(), **roles)
