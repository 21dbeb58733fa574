"""The code blocks of the manual's pages on trainers and apps."""

import re
from pathlib import Path

import torch

PAGES = [
    Path(__file__).parents[2] / "docs" / f"{name}.md"
    for name in ("other-trainers", "lightning", "hugging-face", "hydra-apps")
]


def blocks(heading, language="python"):
    """The blocks between this heading and the next."""
    pages = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    sections = re.split(r"^##? (?=[A-Za-z])", pages, flags=re.M)
    [section] = [text for text in sections if text.startswith(heading + "\n")]
    return re.findall(rf"^```{language}\n(.*?)^```", section, flags=re.M | re.S)


def run(code, names):
    exec(compile(code, "the manual", "exec"), names)
    return names


def shared_setup(**replacements):
    """The names that other-trainers.md begins with, with the same weights each time."""
    torch.manual_seed(0)
    [setup] = blocks("Your own loop, and other trainers")
    return run(setup, {"__name__": "example"}) | replacements


def weights(model):
    return torch.cat([tensor.detach().cpu().flatten() for tensor in model.parameters()])
