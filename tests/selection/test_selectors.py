import contextlib
import fnmatch
import random

import pytest
import torch
from torch import nn

from hydra_optim import ConfigError
from hydra_optim.selection.roles.builtin import BUILT_IN
from tests.selection.helpers import (
    Block,
    Parts,
    blocks,
    image_trunk,
    language_model,
    match,
    matcher,
    selected,
    selector,
    text_trunk,
    under,
)

MODEL = language_model(12)
NORMS = ["norm", *(f"blocks.{n}.norm" for n in range(12))]


@pytest.mark.parametrize(
    ("keys", "paths"),
    [
        ({"min_ndim": 0}, ["embed", "blocks", "norm", "head"]),
        ({"name": "blocks.1"}, ["blocks.1"]),
        ({"name": "blocks.1?"}, ["blocks.10", "blocks.11"]),
        ({"name": "blocks.[0-1].fc1"}, ["blocks.0.fc1", "blocks.1.fc1"]),
        ({"name": "*norm"}, NORMS),
        ({"name": ["embed", "norm.bias"]}, ["embed", "norm.bias"]),
        ({"contains": "blocks.1"}, ["blocks.1", "blocks.10", "blocks.11"]),
        ({"regex": r"\.[23]\.fc2\.b"}, ["blocks.2.fc2.bias", "blocks.3.fc2.bias"]),
        ({"module": "LayerNorm"}, NORMS),
        ({"module": "torch.nn.Embedding"}, ["embed"]),
        ({"name": "blocks.0", "min_ndim": 2}, ["blocks.0.fc1.weight", "blocks.0.fc2.weight"]),
        ({"name": "blocks.0.fc1", "max_ndim": 1}, ["blocks.0.fc1.bias"]),
        ({"blocks": "-2:"}, ["blocks.10", "blocks.11"]),
        ({"blocks": [0, -1]}, ["blocks.0", "blocks.11"]),
        ({"blocks": "::6"}, ["blocks.0", "blocks.6"]),
        ({"any": [{"name": "head"}, {"blocks": 3, "role": "norm"}]}, ["head", "blocks.3.norm"]),
        ({"exclude": {"name": "blocks"}}, ["embed", "norm", "head"]),
    ],
    ids=str,
)
def test_each_key(keys, paths):
    assert selected(MODEL, **keys) == under(MODEL, *paths)


def test_a_number_is_a_name():
    assert selected(nn.Sequential(*blocks(11)), name=1, contains="fc1.b") == {"1.fc1.bias"}


def test_module_matches_subclasses_by_a_bare_name():
    class Wide(nn.Linear):
        pass

    assert selected(Parts(a=Wide(2, 2, False), b=nn.PReLU()), module="Linear") == {"a.weight"}


def test_globs_equal_fnmatch_on_the_name_or_a_path_above_it():
    rng = random.Random(0)
    pieces = ["blocks", "*", "1", "1*", "?", "fc[12]", "norm", "weight", "b*s", "[!0]"]
    names = [name.split(".") for name, _ in MODEL.named_parameters()]
    for _ in range(200):
        pattern = ".".join(rng.choices(pieces, k=rng.randint(1, 4)))
        expected = {
            ".".join(parts)
            for parts in names
            if any(
                fnmatch.fnmatchcase(".".join(parts[: n + 1]), pattern) for n in range(len(parts))
            )
        }
        assert selected(MODEL, name=pattern) == expected, pattern


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"name": "blocks.[24-31]"}, r"select\.name: .*\[24-31\].*Use blocks"),
        ({"name": "blocks.[8-11].*"}, "Use blocks"),
        ({"name": "blocks.[10,11]"}, "Use blocks"),
        ({"role": "visoin"}, r"select\.role: .*Did you mean 'vision'"),
        ({"module": "nn.Linear"}, r"select\.module: cannot import 'nn\.Linear'"),
        ({"module": "torch.nn.Lineer"}, "cannot import"),
        ({"module": "torch.nn.functional"}, "not a class"),
        ({"any": [{"name": "head"}, {"role": "x"}]}, r"select\.any\.1\.role"),
    ],
    ids=str,
)
def test_mistakes_name_the_key_and_the_fix(keys, message):
    with pytest.raises(ConfigError, match=message):
        match(MODEL, **keys)


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ({"name": "*.bais"}, "Did you mean '*.bias'?"),
        ({"name": "block.0"}, "blocks.0."),
        ({"name": "fc1"}, "use contains"),
        ({"contains": "*.bias"}, "use name"),
        ({"name": "head,norm"}, "write a list: [head, norm]"),
        ({"name": "zzz"}, "embed, blocks, norm, head"),
        ({"module": "LayerNrom"}, "LayerNorm"),
        ({"module": "Block"}, "name: 'blocks.0'"),
        ({"role": "vision"}, "+roles.vision.name="),
        ({"blocks": 12}, "blocks has 12"),
        ({"min_ndim": 3}, "[1, 2]"),
        ({"from_model": "absent"}, "optional"),
        ({"name": "head", "role": "bias"}, "no parameter matches them all"),
        ({"name": "head", "exclude": {"role": "head"}}, "exclude removes"),
        ({"any": [{"name": "haed"}]}, "Did you mean 'head'?"),
    ],
    ids=str,
)
def test_an_empty_match_is_explained(keys, hint):
    assert not selected(MODEL, **keys)
    assert hint in matcher(MODEL).why_empty(selector(**keys))


def test_dead_alternatives_are_listed():
    assert match(MODEL, name=["head", "haed"]).dead == ["name 'haed'"]
    assert match(MODEL, any=[{"name": "head"}, {"regex": "zz"}]).dead == ["any.1 (regex 'zz')"]
    assert match(MODEL, {"ends": {"name": ["head", "tail"]}}, role="ends").dead == ["name 'tail'"]


def test_an_absent_hook_is_not_a_dead_pattern():
    assert match(MODEL, any=[{"name": "head"}, {"from_model": "absent"}]).dead == []


@pytest.mark.parametrize(
    ("keys", "missed"),
    [
        ({"name": "head"}, {0: ["embed.weight"]}),
        ({"module": "Embedding"}, {0: ["head.weight"]}),
        ({"role": "head"}, {0: ["embed.weight"]}),
        ({"name": ["head", "embed"]}, {}),
        ({"name": "head", "module": "Embedding"}, {}),
        ({"min_ndim": 2}, {}),
        ({"role": "text"}, {}),
    ],
    ids=str,
)
def test_a_tied_tensor_answers_to_all_its_names(keys, missed):
    found = match(language_model(tied=True), **keys)
    assert 0 in found.indices
    assert found.partial_ties == missed


def test_excluding_one_name_excludes_the_tied_tensor():
    assert "embed.weight" not in selected(language_model(tied=True), exclude={"name": "head"})


def random_keys(rng, depth=0):
    choices = {
        "name": ["blocks", "*.bias", "[", "[]", "[9-0]", "[10-12]", "", ".", "é", "0"],
        "contains": ["fc", "", "*", "\\"],
        "regex": ["^e", "$", r"\d", "(?i)NORM"],
        "module": ["Linear", "Module", "a.b", ".", "torch.", "torch.nn.Module", "builtins.int"],
        "role": [*BUILT_IN, "mine", "nope"],
        "blocks": ["0", "-1", "99", "::-1", "3:1"],
        "from_model": ["parameters", "training", "forward", "norm", "weight", "__class__", "eps"],
        "keywords_from_model": ["absent", "extra_repr", "weight", "__doc__"],
    }
    keys = {k: rng.sample(v, rng.randint(1, 2)) for k, v in choices.items() if rng.random() < 0.2}
    if depth < 2 and rng.random() < 0.3:
        keys["any"] = [random_keys(rng, depth + 1) for _ in range(2)]
    if depth < 2 and rng.random() < 0.2:
        keys["exclude"] = random_keys(rng, depth + 1)
    return keys or {"max_ndim": rng.randint(0, 3)}


def random_module(rng, depth=0):
    leaves = [
        lambda: nn.Linear(4, 4),
        lambda: nn.Conv2d(3, 8, 3),
        lambda: nn.Embedding(9, 4),
        lambda: nn.LayerNorm(4),
        lambda: nn.ParameterList([torch.zeros(2, 2)]),
        lambda: Parts(token=nn.Parameter(torch.zeros(1, 1, 4))),
        nn.ReLU,
        Block,
        image_trunk,
        text_trunk,
    ]
    if depth == 3 or rng.random() < 0.3:
        return rng.choice(leaves)()
    parts = [random_module(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    parts += parts[: rng.random() < 0.2]  # the same module twice
    names = ["vision", "text", "head", "backbone", "layer1", "layer2", "blocks", "gate", "proj"]
    named = dict(zip(rng.sample(names, len(parts)), parts, strict=True))
    return rng.choice([nn.Sequential(*parts), nn.ModuleList(parts), Parts(**named), Parts(**named)])


def test_any_selector_on_any_model_gives_a_match_or_a_config_error():
    rng = random.Random(0)
    answered = 0
    for _ in range(300):
        with torch.device("meta"):
            model = random_module(rng)
        everything = range(len(list(model.parameters())))
        with contextlib.suppress(ConfigError):
            assert min(matcher(model).layers_above(everything, "k").above.values(), default=0) >= 0
        for _ in range(6):
            with contextlib.suppress(ConfigError):
                roles = (
                    {rng.choice(["mine", "head"]): random_keys(rng)} if rng.random() < 0.2 else {}
                )
                asked, wanted = matcher(model, **roles), selector(**random_keys(rng))
                indices = asked.match(wanted, "select").indices
                assert indices <= set(everything)
                assert indices or asked.why_empty(wanted)
                answered += 1
    assert answered > 500
