"""Optimizer steps as passes over lists of plain tensors: in torch, in C and in Triton.

`steps` is the way in, and `choice` decides which of the three sets runs. To see what a pass
computes, read `reference`.
"""

from hydra_optim.kernels.choice import backend_on, has_fast_kernels
from hydra_optim.kernels.rounding import Rounding, moment_dtype, name_key
from hydra_optim.kernels.steps import adam_, elementwise_, finish_, lamb_, norms, novograd_, sgd_
from hydra_optim.kernels.work import Column, Extras, Formula, Pass

__all__ = [
    "Column",
    "Extras",
    "Formula",
    "Pass",
    "Rounding",
    "adam_",
    "backend_on",
    "elementwise_",
    "finish_",
    "has_fast_kernels",
    "lamb_",
    "moment_dtype",
    "name_key",
    "norms",
    "novograd_",
    "sgd_",
]
