"""The examples of docs/selectors.md, on CLIP."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from omegaconf import OmegaConf

import hydra_optim

PAGE = (Path(__file__).parents[2] / "docs" / "selectors.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```yaml\n(.*?)```", PAGE, flags=re.DOTALL)
LRS = [
    {
        "vision_model.encoder.layers.8.mlp.fc1.weight": 2,
        "vision_model.encoder.layers.8.mlp.fc1.bias": 1,
        "vision_model.encoder.layers.7.mlp.fc1.weight": 1,
        "text_model.encoder.layers.11.mlp.fc1.weight": 1,
    },
    {
        "vision_model.post_layernorm.weight": 1,
        "vision_model.encoder.layers.0.mlp.fc1.weight": 0.1,
        "vision_model.encoder.layers.11.mlp.fc1.weight": 0.2,
        "text_projection.weight": 2,
    },
    {
        "text_projection.weight": 0.5,
        "text_model.encoder.layers.11.mlp.fc1.weight": 0.25,
        "vision_model.encoder.layers.10.mlp.fc1.weight": 0.125,
        "vision_model.embeddings.patch_embedding.weight": 0.5**14,
    },
]


@pytest.mark.parametrize(("example", "lrs"), list(zip(EXAMPLES, LRS, strict=True)), ids="012")
def test_example(example, lrs):
    with torch.device("meta"):
        model = transformers.CLIPModel(transformers.CLIPConfig())
    cfg = OmegaConf.merge(
        {"optimizer": {"_target_": "torch.optim.SGD", "lr": 1}}, OmegaConf.create(example)
    )
    plan = hydra_optim.resolve(model, cfg)
    assert {name: plan[name].lr for name in lrs} == pytest.approx(lrs)
