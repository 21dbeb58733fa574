"""A Hugging Face Llama and a timm ViT at any width, neither of them edited."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from search_tasks import fashion
from timm.models import VisionTransformer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import LlamaConfig, LlamaForCausalLM

import hydra_optim

HEAD_SIZE = 16
CONTEXT = 32
STEPS = 200

Examples = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Task:
    model: Callable[[int], nn.Module]
    data: Callable[[], tuple[Examples, Examples]]
    batch_size: int

    def run(
        self, cfg: dict, width: int, seed: int, batch_ratio: int = 1, init_scale: float = 1
    ) -> float:
        """The validation loss after training. A larger batch sees the same examples."""
        (inputs, labels), validation = self.data()
        examples = torch.Generator().manual_seed(seed)
        order = torch.randint(len(labels), (STEPS * self.batch_size,), generator=examples)
        batches = order.split(self.batch_size * batch_ratio)
        torch.manual_seed(seed)
        model = self.model(width)
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.weight.data *= init_scale
        optimizer = hydra_optim.build_optimizer(model, cfg)
        scheduler = hydra_optim.build_scheduler(optimizer, cfg, total_steps=len(batches))
        for batch in batches:
            if not (loss := loss_of(model, inputs[batch], labels[batch])).isfinite():
                return math.inf
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
        with torch.no_grad():
            return loss_of(model.eval(), *validation).item()


def loss_of(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    output = model(inputs)
    return cross_entropy(getattr(output, "logits", output).flatten(0, -2), labels.flatten())


def llama(width: int) -> nn.Module:
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=2 * width,
        num_attention_heads=width // HEAD_SIZE,
        num_hidden_layers=2,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def vit(width: int) -> nn.Module:
    image = {"img_size": 28, "patch_size": 7, "in_chans": 1, "num_classes": 10}
    heads = width // HEAD_SIZE
    return VisionTransformer(**image, embed_dim=width, num_heads=heads, depth=2, mlp_ratio=2)


@functools.cache
def python_manual() -> tuple[Examples, Examples]:
    """The bytes of the reference that comes with Python. The next one is each one's label."""
    paragraphs = dict.fromkeys(each for text in topics.values() for each in text.split("\n\n"))
    text = torch.tensor(list("\n\n".join(paragraphs).encode()))
    rows = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    is_held_out = torch.arange(len(rows)) % 20 == 0
    return tuple((each[:, :-1], each[:, 1:]) for each in (rows[~is_held_out], rows[is_held_out]))


TASKS = {
    "Llama": Task(llama, python_manual, batch_size=16),
    "ViT": Task(vit, lambda: fashion(60_000, 1_000), batch_size=32),
}
