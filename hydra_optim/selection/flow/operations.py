"""What functions of torch do with their operands, by name. Any other mixes them all."""

from hydra_optim.selection.flow.graph import Use
from hydra_optim.selection.model.patterns import vocabulary

_CONVOLUTIONS = vocabulary(
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution"
)
# Layers, and how many of their first arguments are data. The others are the layer's own.
DATA_ARGUMENTS = dict.fromkeys(("linear", "embedding", "embedding_bag", *_CONVOLUTIONS), 1) | {
    "bilinear": 2,
    "multi_head_attention_forward": 3,
}
PRODUCTS = vocabulary(
    "matmul rmatmul mm bmm mv addmm addmv addbmm baddbmm einsum tensordot inner grouped_mm lstm "
    "gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"
).union(DATA_ARGUMENTS)
INDEXING = vocabulary("getitem index index_select gather take_along_dim")
_JOINING = vocabulary(
    "cat concat concatenate stack hstack vstack add radd iadd sub rsub isub where setitem copy "
    "masked_scatter index_put scaled_dot_product_attention"
)
# These take only the form of a tensor, or of all tensors but the first.
MAKE_FROM_FORM = vocabulary(
    "new_zeros new_ones new_full new_empty new_tensor zeros_like ones_like empty_like full_like "
    "rand_like randn_like randint_like"
)
KEEP_FIRST = vocabulary("to type type_as view_as expand_as reshape_as")
# What these make inside a model may be an input, such as a latent or a timestep.
MAY_MAKE_INPUT = vocabulary(
    "rand randn randint normal rand_like randn_like randint_like tensor as_tensor new_tensor"
)
UNFILLED = vocabulary("empty empty_like new_empty empty_strided")
DETACHING = vocabulary("detach data")
UPSCALING = vocabulary("conv_transpose2d conv_transpose3d pixel_shuffle max_unpool2d max_unpool3d")
# The meta device has no values. Code that asks for one takes the branch for zero.
META_VALUES = {"item": 0, "int": 0, "float": 0.0, "bool": False}


def use_by(name: str) -> Use:
    if name in ("embedding", "embedding_bag") or name in INDEXING:
        return Use.LOOKED_UP
    if name in PRODUCTS:
        return Use.MULTIPLIED
    return Use.JOINED if name in _JOINING else Use.OTHER
