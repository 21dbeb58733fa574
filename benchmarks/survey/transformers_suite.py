"""transformers architectures, against their configs, their accessors and a traced forward pass."""

import contextlib
import inspect
import re
from functools import partial
from operator import attrgetter

import peft
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from benchmarks.survey.architectures import ARCHITECTURES, EXPERTS, UNTRACED
from benchmarks.survey.checks import (
    DECAY,
    settings,
    wrong_decay,
    wrong_lrs,
    wrong_muon,
    wrong_tower,
)
from benchmarks.survey.flow import Specimen, judge_of

LORA = "+LoRA"


def names():
    return [*ARCHITECTURES, f"LlamaForCausalLM{LORA}", f"LlavaForConditionalGeneration{LORA}"]


def checks(name):
    transformers.logging.set_verbosity_error()
    facts = ARCHITECTURES[name.removesuffix(LORA)]
    cls = getattr(transformers, name.removesuffix(LORA))
    with torch.device("meta"):
        model = net = cls(cls.config_class())
        if name.endswith(LORA):
            lora = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
            model = peft.get_peft_model(net, lora)
            yield "lora_plus", partial(_lora_plus, model)
    stacks = [_blocks(net, pattern, count) for pattern, count in facts.stacks.items()]
    yield "no_decay", partial(_no_decay, model, net, stacks)
    yield "layer_decay", partial(_layer_decay, model, net, stacks)
    if lrs := _lrs_by_running_order(net, stacks):
        yield "layer_decay, ends of a stack", lambda: wrong_lrs(settings(model, "layer_decay"), lrs)
    yield "muon", partial(_muon, model, net, stacks)
    for preset, path in (("vision_lowlr", facts.vision), ("text_lowlr", facts.text)):
        if path is not None:
            tower = set(net.get_submodule(path).parameters()) - _untied_output(net)
            yield preset, partial(wrong_tower, model, preset, tower)
    if name.removesuffix(LORA) not in UNTRACED:
        build, inputs = partial(_in_bf16, name, model), partial(_inputs, net)
        specimen = Specimen(build, inputs, headless=facts.headless)
        for label, check in judge_of(name, model, specimen).checks():
            yield f"{label}, traced", check


def _in_bf16(name, model):
    """The experts' kernel takes nothing else."""
    return model.bfloat16() if name in EXPERTS else model


def _blocks(net, pattern, count):
    """The modules at these paths, which must be as many as the config says."""
    regex = pattern.replace("N", r"\d+")
    blocks = [module for path, module in net.named_modules() if re.fullmatch(regex, path)]
    stated = attrgetter(*count.split())(net.config)
    if len(blocks) != (stated if isinstance(stated, int) else sum(stated)):
        raise LookupError(f"{type(net).__name__}: {len(blocks)} at {pattern}, {count} is {stated}")
    return blocks


def _accessed(net, accessor):
    """The weight of what `get_input_embeddings` or `get_output_embeddings` gives, as a set."""
    with contextlib.suppress(NotImplementedError, AttributeError):
        return {getattr(net, accessor)().weight}
    return set()


def _untied_output(net):
    return _accessed(net, "get_output_embeddings") - _accessed(net, "get_input_embeddings")


def _classifiers(net):
    """Layers outside the base model with an output for each label."""
    base, labels = set(net.base_model.modules()), net.config.num_labels
    layers = (m for m in net.modules() if isinstance(m, nn.Linear) and m not in base)
    return {layer.weight for layer in layers if layer.out_features in (labels, labels + 1)}


def _block_matrices(net, stacks):
    """The linear maps in the blocks, experts' too, and apart from them the routers."""
    config = net.config.get_text_config()
    counts = ("num_local_experts", "num_experts", "n_routed_experts")
    experts = next(filter(None, (getattr(config, count, None) for count in counts)), None)
    matrices, routers = set(), set()
    for block in (block for blocks in stacks for block in blocks):
        for path, layer in block.named_modules():
            if isinstance(layer, nn.Linear | Conv1D) and "position_bias" not in path:
                matrices.add(layer.weight)
        for name, tensor in block.named_parameters():
            if experts and tensor.shape[:1] == (experts,) and "bias" not in name:
                if tensor.ndim == 3:
                    matrices.add(tensor)
                elif ".gate." in name or ".router." in name:
                    routers.add(tensor)
    return {matrix for matrix in matrices - routers if min(matrix.shape) > 1}, routers


def _no_decay(model, net, stacks):
    exempt = {tensor for tensor in net.parameters() if tensor.ndim < 2}
    words = _accessed(net, "get_input_embeddings")
    for module in net.modules():
        if type(module).__name__.endswith("Norm"):
            exempt.update(module.parameters())
        if positions := getattr(getattr(module, "config", None), "max_position_embeddings", None):
            tables = (m.weight for m in module.modules() if isinstance(m, nn.Embedding))
            exempt.update(t for t in tables if t not in words and 0 <= len(t) - positions <= 2)
    decayed = _block_matrices(net, stacks)[0] | words | _untied_output(net) | _classifiers(net)
    return wrong_decay(model, exempt=exempt, decayed=decayed)


def _layer_decay(model, net, stacks):
    expected = dict.fromkeys(_untied_output(net) | _classifiers(net), 1)
    for blocks in stacks:
        for number, block in enumerate(blocks):
            expected.update(dict.fromkeys(block.parameters(), DECAY ** (len(blocks) - number)))
        if owner := _sole_owner(net, blocks, stacks):
            for table in _accessed(owner, "get_input_embeddings"):
                expected[table] = DECAY ** (len(blocks) + 1)
    return wrong_lrs(settings(model, "layer_decay"), expected)


def _muon(model, net, stacks):
    matrices, routers = _block_matrices(net, stacks)
    tables = {m.weight for m in net.modules() if isinstance(m, nn.Embedding)}
    ends = _accessed(net, "get_input_embeddings") | _accessed(net, "get_output_embeddings")
    ends = {weight for weight in ends if weight.ndim != 3}  # an audio model's first Conv1d
    return wrong_muon(model, hidden=matrices, others=routers | tables | ends | _classifiers(net))


def _lora_plus(model):
    layers = [m for m in model.modules() if isinstance(m, peft.tuners.lora.LoraLayer)]
    expected = {layer.lora_A["default"].weight: 1 for layer in layers}
    expected |= {layer.lora_B["default"].weight: 16 for layer in layers}
    return wrong_lrs(settings(model, "lora_plus"), expected)


def _sole_owner(net, blocks, stacks):
    """The smallest model that holds these blocks, if it holds no other stack."""
    models = [m for m in net.modules() if isinstance(m, transformers.PreTrainedModel)]
    inside = [set(model.modules()) for model in models]
    holders = [pair for pair in zip(models, inside, strict=True) if blocks[0] in pair[1]]
    owner, modules = holders[-1]
    return owner if sum(other[0] in modules for other in stacks) == 1 else None


class _FirstUse(TorchFunctionMode):
    """Records the order in which parameters enter computations."""

    def __init__(self):
        super().__init__()
        self.order = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            for argument in (*args, *(kwargs or {}).values()):
                if isinstance(argument, nn.Parameter):
                    self.order.setdefault(argument, len(self.order))
        return result


def _lrs_by_running_order(net, stacks):
    """What runs before a stack's first block is at its bottom, and after its last, on top."""
    expected = {}
    for blocks in stacks:
        owner = _sole_owner(net, blocks, stacks)
        order = _trace(owner) if owner else {}
        in_blocks = [order[p] for block in blocks for p in block.parameters() if p in order]
        finished = any(p in order for p in blocks[-1].parameters())
        for tensor, place in order.items() if in_blocks else ():
            if tensor.requires_grad and place < min(in_blocks):
                expected[tensor] = DECAY ** (len(blocks) + 1)
            elif tensor.requires_grad and finished and place > max(in_blocks):
                expected[tensor] = 1
    return expected


def _trace(model):
    """As much of a forward pass as the meta device allows: it has no values to branch on."""
    with _FirstUse() as use, torch.device("meta"), torch.no_grad(), contextlib.suppress(Exception):
        model.eval()(**_inputs(model))
    return use.order


def _inputs(model):
    config = model.config
    size = getattr(getattr(config, "vision_config", config), "image_size", 224)
    size = (size, size) if isinstance(size, int) else size
    frames = [config.num_frames] if hasattr(config, "num_frames") else []
    inputs = {
        "input_ids": torch.zeros(2, 8, dtype=torch.long),
        "pixel_values": torch.zeros(2, *frames, 3, *size),
        "input_values": torch.zeros(2, 8000),
        "input_features": torch.zeros(2, getattr(config, "num_mel_bins", 80), 3000),
    }
    if hasattr(config, "time_stride"):  # a spectrogram
        inputs["input_values"] = torch.zeros(2, config.max_length, config.num_mel_bins)
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.zeros(2, 8, dtype=torch.long)
    accepted = inspect.signature(model.forward).parameters
    return {name: value for name, value in inputs.items() if name in accepted}
