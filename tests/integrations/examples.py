"""The code blocks of docs/other-trainers.md."""

import re
from pathlib import Path

import torch

PAGE = Path(__file__).parents[2] / "docs" / "other-trainers.md"


def blocks(heading, language="python"):
    """The blocks between this heading and the next."""
    sections = re.split(r"^##? (?=[A-Za-z])", PAGE.read_text(encoding="utf-8"), flags=re.M)
    [section] = [text for text in sections if text.startswith(heading + "\n")]
    return re.findall(rf"^```{language}\n(.*?)^```", section, flags=re.M | re.S)


def run(code, names):
    exec(compile(code, PAGE.name, "exec"), names)
    return names


def shared_setup(**replacements):
    """The names that the page's first block defines, with the same weights each time."""
    torch.manual_seed(0)
    [setup] = blocks("Other trainers")
    return run(setup, {"__name__": "example"}) | replacements


def weights(model):
    return torch.cat([tensor.detach().cpu().flatten() for tensor in model.parameters()])
