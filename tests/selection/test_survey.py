"""A quick sample of `python -m benchmarks.survey`, and what it does not cover."""

import contextvars

import peft
import pytest
import torch
import transformers

from benchmarks.survey import run, timm_suite, trace, transformers_suite
from benchmarks.survey.checks import Verdict, judge
from hydra_optim import ConfigError
from hydra_optim.selection.roles import structure
from hydra_optim.selection.roles.builtin import BuiltInRoles
from hydra_optim.selection.selectors import Layers, Matcher
from tests.selection.helpers import selected, under

TIMM = ["test_vit", "resnet18", "convnext_atto", "swinv2_tiny_window8_256", "pit_ti_224"]
TRANSFORMERS = [
    "BertForMaskedLM",
    "GPT2LMHeadModel",
    "T5ForConditionalGeneration",
    "MixtralForCausalLM",
    "SegformerForSemanticSegmentation",
    "DetrForObjectDetection",
    "WhisperForConditionalGeneration",
    "CLIPModel",
    "LlavaForConditionalGeneration+LoRA",
]


@pytest.fixture(autouse=True)
def fresh_traces(monkeypatch, tmp_path):
    monkeypatch.setattr(trace, "CACHE", tmp_path)


def build(name):
    cls = getattr(transformers, name)
    with torch.device("meta"):
        return cls(cls.config_class())


def failures(suite, name):
    results = {label: judge(check) for label, check in suite.checks(name)}
    assert len(results) >= 4
    return {label: result for label, result in results.items() if result[0] is not Verdict.RIGHT}


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    if "swinv2" in name:
        pytest.importorskip("timm", "1.0.32", reason="its own factory decays cpb_mlp by mistake")
    assert failures(timm_suite, name) == {}


@pytest.mark.skipif(transformers.__version__ < "5", reason="the survey has version 5's paths")
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    assert failures(transformers_suite, name) == {}


@pytest.mark.parametrize(
    ("suite", "name"), [(timm_suite, "test_vit"), (run.SUITES["torchvision"], "resnet18")]
)
def test_every_check_can_fail(suite, name, monkeypatch):
    for role in ("no_decay", "hidden_matrix", "head"):
        monkeypatch.setattr(BuiltInRoles, role, lambda self, key: {2, 3})
    for role in ("vision", "text"):
        monkeypatch.setattr(BuiltInRoles, role, lambda self, key: {0})

    def upside_down(self, indices, key, stacks):
        return Layers({index: index for index in indices}, {}, None)

    monkeypatch.setattr(Matcher, "layers_above", upside_down)
    assert {judge(check)[0] for _, check in suite.checks(name)} == {Verdict.WRONG}
    assert not run.passes(run.run_suite("broken", suite, [name]))


@pytest.mark.parametrize("options", [["--example"], []])
def test_the_command_prints_the_counts(options, capsys, monkeypatch):
    if options:
        monkeypatch.setattr(structure, "read", None)
    assert (
        contextvars.Context().run(run.main, ["torchvision", "--models", "alexnet", *options]) == 0
    )
    assert "| **plans** | 5 | 0 | 0 | 0 |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("CLIPModel", ["visual_projection", "text_projection"]),
        ("DetrForObjectDetection", ["class_labels_classifier", "bbox_predictor"]),
        ("BertModel", []),
        ("SiglipModel", []),
    ],
)
def test_heads_that_no_accessor_gives(name, paths):
    model = build(name)
    assert selected(model, role="head") == under(model, *paths)


def test_tables_in_a_model_that_takes_no_text_are_no_text_tower():
    assert selected(build("SamModel"), role="text") == set()


def test_a_single_stream_model_has_no_towers():
    with pytest.raises(ConfigError, match="no module of it is clearly the vision tower"):
        selected(build("ViltModel"), role="vision")


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["query", "word_embeddings"]),
        peft.IA3Config(target_modules=["key"], feedforward_modules=[]),
        peft.PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=2),
    ],
    ids=["lora", "ia3", "prompt"],
)
def test_adapters_are_what_peft_trains(config):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 20}
    model = peft.get_peft_model(transformers.BertModel(transformers.BertConfig(**sizes)), config)
    trained = {name for name, tensor in model.named_parameters() if tensor.requires_grad}
    assert selected(model, role="adapter") == trained
