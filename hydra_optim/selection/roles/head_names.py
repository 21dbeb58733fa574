"""What authors call a head."""

from hydra_optim.selection.model.inventory import Node
from hydra_optim.selection.model.patterns import vocabulary, words

DETECTION_HEADS = ("class_embed", "bbox_embed")
_HEAD = vocabulary("head heads classifier classifiers predictor logits unembed unembedding")
_ATTENTION = vocabulary("attn attention multi")


def is_named_head(node: Node) -> bool:
    said = words(node.name)
    if said & _HEAD:
        return not said & _ATTENTION
    return node.name == "fc" or node.name.endswith(DETECTION_HEADS)
