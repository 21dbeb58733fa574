"""What a single parameter is, judged by its owner, its shape and its own name."""

import enum

from torch import nn

from hydra_optim import private_api
from hydra_optim.selection.model.inventory import Inventory, Node, Slot
from hydra_optim.selection.model.model_hooks import nodes_with
from hydra_optim.selection.model.patterns import per_class, vocabulary, words


class Kind(enum.IntEnum):
    BIAS = enum.auto()
    NORM = enum.auto()
    GAIN = enum.auto()  # any other scalar or vector: layer scales, logit scales
    POSITION = enum.auto()  # position embeddings, class and mask tokens
    POSITION_BIAS = enum.auto()  # what is added to attention scores
    LOOKUP = enum.auto()  # any other embedding table
    PIXEL_INPUT = enum.auto()  # the layer that reads raw images
    MATRIX = enum.auto()  # a linear map from one hidden space to another
    LEARNED_DATA = enum.auto()  # what a run showed to be only added or concatenated
    OTHER = enum.auto()  # routers, depthwise kernels, state-space rates, learned queries


class _Layer(enum.Enum):
    NORM = enum.auto()
    NAMED_LIKE_A_NORM = enum.auto()
    LOOKUP = enum.auto()
    LINEAR = enum.auto()
    CONVOLUTION = enum.auto()
    OTHER = enum.auto()


_NORM = vocabulary("norm layernorm rmsnorm batchnorm groupnorm normalization ln bn gn grn")
_BIAS = vocabulary("bias biases")
_POSITION = vocabulary("pos position positions positional wpe pe rel relative rpe rpb posemb")
_SPECIAL_TOKEN = vocabulary("cls class dist distillation mask reg register registers storage")
_EMBEDDING = vocabulary("emb embs embed embeds embedding embeddings")
_TOKEN = vocabulary("token tokens probe")
_NOT_A_MAP = vocabulary(
    "log table query queries latent latents prompt prompts codebook codevectors freqs gamma scale "
    "time decay prototypes memory"
)
_WEIGHT = vocabulary("weight weights w proj projection kernel")
_ROUTER = vocabulary("router gate gating")
_ADAPTER = vocabulary("adapter adapters adaptor lora")
# Segments that peft puts between a layer's name and its weight.
_PEFT_SEGMENTS = vocabulary("base_layer original_module modules_to_save default")


def kind_of(slot: Slot) -> Kind:
    shape, owner = slot.parameter.shape, slot.owner
    layer = _layer(type(owner.module))
    said = words(slot.attribute)
    if isinstance(owner.module, nn.ParameterDict | nn.ParameterList):
        said |= words(owner.name)
    if layer is _Layer.NORM:
        return Kind.NORM
    if layer is _Layer.LINEAR or layer is _Layer.CONVOLUTION:
        return Kind.BIAS if said & _BIAS else _kind_of_weight(slot, layer)
    if layer is _Layer.LOOKUP and len(shape) > 1:
        return _kind_of_table(_table_label(owner) | words(type(owner.module).__name__))
    is_vector = len(shape) < 2 or (len(shape) > 2 and sum(size > 1 for size in shape) < 2)
    if not owner.children and (
        layer is _Layer.NAMED_LIKE_A_NORM or (is_vector and _label(owner) & _NORM)
    ):
        return Kind.NORM
    if said & _BIAS:
        return Kind.POSITION_BIAS if said & _POSITION and not is_vector else Kind.BIAS
    return _kind_of_loose_tensor(slot, said, is_vector)


def _kind_of_weight(slot: Slot, layer: _Layer) -> Kind:
    shape, owner = slot.parameter.shape, slot.owner
    if len(shape) < 2:
        return Kind.GAIN
    if owner.parent and _computes_position_bias(owner.parent):
        return Kind.POSITION_BIAS
    if _reads_pixels(owner.module) if layer is _Layer.CONVOLUTION else _embeds_patches(owner):
        return Kind.PIXEL_INPUT
    if 1 in shape[:2] or _is_router(owner):
        return Kind.OTHER
    return Kind.MATRIX


def _kind_of_table(said: frozenset[str]) -> Kind:
    if said & _BIAS:
        return Kind.POSITION_BIAS
    if said & _POSITION or (said & _SPECIAL_TOKEN and said & _TOKEN):
        return Kind.POSITION
    return Kind.LOOKUP


def _kind_of_loose_tensor(slot: Slot, said: frozenset[str], is_vector: bool) -> Kind:
    """The kind of a parameter whose module is not a standard layer."""
    shape = slot.parameter.shape
    if said <= _WEIGHT | _EMBEDDING:
        said |= _table_label(slot.owner)  # `pos_embed.weight`
    if said & _SPECIAL_TOKEN and (said & (_TOKEN | _EMBEDDING) or said <= _SPECIAL_TOKEN):
        return Kind.POSITION
    if said & _TOKEN and not said & (_EMBEDDING | _WEIGHT):
        return Kind.POSITION
    if said & _POSITION and not said & {"proj", "conv"}:
        return Kind.POSITION
    if is_vector or said >= {"logit", "scale"}:
        return Kind.GAIN
    if said & _EMBEDDING:
        return Kind.LOOKUP
    if 1 in shape[:2] or _is_router(slot.owner) or (said & _NOT_A_MAP and not said & _WEIGHT):
        return Kind.OTHER
    return Kind.MATRIX


@per_class
def _layer(cls: type) -> _Layer:
    private_api.check("layer_kinds")
    from torch.nn.modules.batchnorm import _NormBase
    from torch.nn.modules.conv import _ConvNd

    if issubclass(cls, _NormBase | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm):
        return _Layer.NORM
    if issubclass(cls, nn.Embedding | nn.EmbeddingBag):
        return _Layer.LOOKUP
    if issubclass(cls, nn.Linear):
        return _Layer.LINEAR
    if issubclass(cls, _ConvNd):
        return _Layer.CONVOLUTION
    said = frozenset().union(*(words(base.__name__) for base in cls.__mro__))
    if said & _NORM and not said & {"linear", "conv", "dense", "head", "attention", "embedding"}:
        return _Layer.NAMED_LIKE_A_NORM
    return _Layer.OTHER


def _label(node: Node) -> frozenset[str]:
    """The words of the name that the model's author gave this module."""
    while node.parent and (node.name in _PEFT_SEGMENTS or node.name.isdigit()):
        node = node.parent
    return words(node.name)


def _table_label(node: Node) -> frozenset[str]:
    """The words that name a table. Its parent's count too, as in `position_embed.rows`."""
    above = words(node.parent.name) if node.parent else frozenset()
    return _label(node) | (above & _POSITION if above & _EMBEDDING else frozenset())


def _reads_pixels(conv: nn.Module) -> bool:
    return (
        isinstance(conv, nn.Conv2d | nn.Conv3d)
        and conv.in_channels <= min(4, conv.out_channels - 1)
        and conv.groups == 1
        and conv.kernel_size[-2] == conv.kernel_size[-1] > 1  # a text CNN's kernels are wide
    )


def _embeds_patches(node: Node) -> bool:
    said = _label(node)
    return "patch" in said and not said.isdisjoint(_EMBEDDING)


def _computes_position_bias(node: Node) -> bool:
    """Whether it is a small MLP in place of a table of position biases, as in SwinV2."""
    return node.name == "cpb_mlp" or words(node.name) >= {"position", "bias", "mlp"}


def _is_router(node: Node) -> bool:
    """Whether it is a gate beside experts. In a gated MLP, `gate` is an ordinary matrix."""
    return any(
        "router" in words(gate.name)
        or any("experts" in words(other.name) for other in gate.parent.children)
        for gate in (node, node.parent)
        if gate and gate.parent and words(gate.name) & _ROUTER
    )


def adapter_slots(inventory: Inventory) -> set[int]:
    """What peft's layers declare as theirs, and whatever is named adapter or LoRA."""
    slots = inventory.where(lambda slot: words(slot.attribute) & _ADAPTER)
    for node in inventory.nodes:
        if words(node.name) & _ADAPTER:
            slots.update(node.span)
    for node in nodes_with(inventory, "adapter_layer_names"):
        declared = set(getattr(node.module, "adapter_layer_names", ())) - {"modules_to_save"}
        slots.update(*(child.span for child in node.children if child.name in declared))
    for node in nodes_with(inventory, "peft_type"):
        slots.update(*(child.span for child in node.children if child.name == "prompt_encoder"))
    return slots
