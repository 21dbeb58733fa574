"""Models that have gradients, and are never run."""

import torch
from torch import nn


def llama(width=4096, hidden=11008, layers=32, words=32000):
    """By default, the names and shapes of Llama 2 7B."""

    def linear(inputs, outputs):
        return nn.Linear(inputs, outputs, bias=False)

    def layer():
        attention = {f"{name}_proj": linear(width, width) for name in "qkvo"}
        mlp = {f"{name}_proj": linear(width, hidden) for name in ("gate", "up")}
        return nn.ModuleDict(
            {
                "self_attn": nn.ModuleDict(attention),
                "mlp": nn.ModuleDict(mlp | {"down_proj": linear(hidden, width)}),
                "input_layernorm": nn.RMSNorm(width),
                "post_attention_layernorm": nn.RMSNorm(width),
            }
        )

    with torch.device("meta"):
        return nn.ModuleDict(
            {
                "embed_tokens": nn.Embedding(words, width),
                "layers": nn.ModuleList(layer() for _ in range(layers)),
                "norm": nn.RMSNorm(width),
                "lm_head": linear(width, words),
            }
        )


def placed(model, dtype, device="cuda:0", **others):
    """`others` gives children of the model another device or dtype, as options of `torch.ones`."""
    for name, weight in list(model.named_parameters()):
        options = {"dtype": dtype, "device": device} | others.get(name.split(".")[0], {})
        owner, _, leaf = name.rpartition(".")
        new = nn.Parameter(torch.ones(weight.shape, **options))
        new.grad = torch.ones(weight.shape, **options)
        model.get_submodule(owner).register_parameter(leaf, new)
    return model


def size(model):
    return sum(weight.numel() for weight in model.parameters())


def small(width=2048):
    """Few tensors, as each costs time. At this width, the vector and the tables weigh nothing."""
    with torch.device("meta"):
        return nn.ModuleDict(
            {
                "embed": nn.Embedding(width, width),
                "hidden": nn.Linear(width, width, bias=False),
                "norm": nn.RMSNorm(width),
                "head": nn.Linear(width, width, bias=False),
            }
        )
