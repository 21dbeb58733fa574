"""Text towers: each tokenizes its own text and gives one vector for each text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from hydra_optim.config.errors import ConfigError, first_line

Tokens = dict[str, Tensor]


class TextTower(nn.Module, ABC):
    width: int

    @abstractmethod
    def tokenize(self, texts: Sequence[str]) -> Tokens:
        """The keyword arguments of `forward`."""


@dataclass
class SmallText:
    width: int = field(default=64, metadata={"min": 1})
    """The size of the tower's vectors, and of the space that both towers share."""
    depth: int = field(default=1, metadata={"min": 1})
    """The number of transformer blocks."""
    heads: int = field(default=4, metadata={"min": 1})
    """Attention heads in a block."""
    max_length: int = field(default=128, metadata={"min": 1})
    """Texts are cut after this many bytes."""

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ConfigError(
                f"model.text.width={self.width} is not a multiple of "
                f"model.text.heads={self.heads}. Change one of them."
            )


class ByteTransformer(TextTower):
    """Reads UTF-8 bytes, so it needs no vocabulary and takes any language."""

    START = 256  # gives even an empty text a token

    def __init__(self, config: SmallText) -> None:
        super().__init__()
        self.width, self.max_length = config.width, config.max_length
        self.token_embedding = nn.Embedding(self.START + 1, self.width)
        self.position_embedding = nn.Embedding(self.max_length + 1, self.width)
        for embedding in (self.token_embedding, self.position_embedding):
            nn.init.normal_(embedding.weight, std=0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                self.width,
                config.heads,
                dim_feedforward=4 * self.width,
                dropout=0.0,
                activation="gelu",
                batch_first=True,
                norm_first=True,
            )
            for _ in range(config.depth)
        )
        self.norm = nn.LayerNorm(self.width)

    def tokenize(self, texts: Sequence[str]) -> Tokens:
        rows = [torch.tensor([self.START, *text.encode()[: self.max_length]]) for text in texts]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1)
        return {"input_ids": ids.clamp(min=0), "attention_mask": ids >= 0}

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        states = self.token_embedding(input_ids) + self.position_embedding(positions)
        for block in self.blocks:
            states = block(states, src_key_padding_mask=~attention_mask)
        return _mean_over_tokens(self.norm(states), attention_mask)


@dataclass
class HubText:
    name: str
    """A Hugging Face model's name, or a folder that holds one and its tokenizer."""
    max_length: int = field(default=77, metadata={"min": 1})
    """Texts are cut after this many tokens."""


class HubEncoder(TextTower):
    """A pretrained Hugging Face encoder, averaged over its tokens."""

    def __init__(self, config: HubText, load_weights: bool) -> None:
        super().__init__()
        try:
            from transformers import AutoConfig, AutoModel, AutoTokenizer
        except ImportError as error:
            raise ConfigError(
                "model=pretrained_towers needs transformers: install hydra-optim[transformers]."
            ) from error
        try:
            if load_weights:
                self.tokenizer = AutoTokenizer.from_pretrained(config.name)
                self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
                model = AutoModel.from_pretrained(config.name, dtype=torch.float32)
            else:
                model = AutoModel.from_config(AutoConfig.from_pretrained(config.name))
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"model.text.name={config.name!r} could not be loaded: {first_line(error)}. "
                "Give a Hugging Face model's name or folder."
            ) from error
        if model.config.is_encoder_decoder:
            model = model.get_encoder()
        elif hasattr(model, "text_model"):  # CLIP and its kin
            model = model.text_model
        if getattr(model, "pooler", None) is not None:
            model.pooler = None  # it would get no gradient, which DDP refuses
        self.model = model.train()
        self.width, self.max_length = model.config.hidden_size, config.max_length

    def tokenize(self, texts: Sequence[str]) -> Tokens:
        tokens = self.tokenizer(
            list(texts),
            padding=True,
            truncation=True,
            max_length=min(self.max_length, self.tokenizer.model_max_length),
            return_attention_mask=True,
            return_tensors="pt",
        )
        return {name: tokens[name] for name in ("input_ids", "attention_mask")}

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        output = self.model(input_ids=input_ids, attention_mask=attention_mask)
        return _mean_over_tokens(output.last_hidden_state, attention_mask)


def _mean_over_tokens(states: Tensor, mask: Tensor) -> Tensor:
    weights = mask.unsqueeze(-1).to(states.dtype)
    return (states * weights).sum(1) / weights.sum(1)
