"""DeepSpeed's ZeRO.

It replaces each group's parameters by flat fp32 *pieces*, calls `step()` once for each piece, and
copies the result to the model. What works element by element, as AdamW and Lookahead do, is right
on pieces.
"""

import contextlib
import itertools
import math
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from hydra_optim import private_api
from hydra_optim.config.errors import ConfigError
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import GradClip
from hydra_optim.optimizers.groups import Group, tensors_in
from hydra_optim.optimizers.sharding.interface import Sharding, obstacle_to_flat_pieces
from hydra_optim.planning.optimizer_wrappers import layers
from hydra_optim.planning.traits import Traits
from hydra_optim.selection.model.patterns import lineage

NEEDING_THE_NORM = ("skip_above_sigma", "max_skips", "norm")
_ONLY_PIECES = (
    "DeepSpeed's ZeRO steps one piece of the model at a time, so only DeepSpeed knows the norm of "
    "all gradients."
)


class Zero(Sharding):
    steps_the_model = keeps_shapes = False

    def is_in_use(self, groups: Sequence[Group]) -> bool:
        firsts = [weight for group in groups for weight in group["params"][:1]]
        is_recounted = any(map(_is_recounted, groups))
        if not is_recounted and all(isinstance(weight, nn.Parameter) for weight in firsts):
            return _have(firsts, "ds_id")  # `zero.Init` cuts the parameters before we build
        if (model := self.model()) is None:
            return False
        tensors = tensors_in(groups)  # in stage 3, none between steps
        if any(tensor.ndim != 1 for tensor in tensors):
            return False
        is_marked = any(_have(model.parameters(), mark) for mark in ("_hp_mapping", "ds_id"))
        # Unmarked ones, one for each parameter, are what accelerate puts there while it shards.
        are_pieces = is_marked or (is_recounted and bool(tensors))
        return are_pieces and set(tensors).isdisjoint(model.parameters())

    def obstacle(self, name: str, traits: Traits, tensors: Sequence[Tensor]) -> str | None:
        return obstacle_to_flat_pieces("DeepSpeed's ZeRO", name, traits)

    def check_clipping(self, clips: Mapping[str, GradClip]) -> None:
        for (key, clip), name in itertools.product(clips.items(), NEEDING_THE_NORM):
            if (value := getattr(clip, name)) is None:
                continue
            fix = f"DeepSpeed has no such setting. Remove {key}.{name}, or use FSDP2 or DDP."
            if len(clips) == 1 and can_clip_for_us(clip):
                fix = (
                    f'Remove {key}.norm, and set "gradient_clipping": {value:g} in the DeepSpeed '
                    "config."
                )
            raise mistake(f"{key}.{name}", value, f"{_ONLY_PIECES} {fix}")

    def begins_step(self, optimizer: Optimizer, stepped: set[int]) -> bool:
        tensors = tensors_in(optimizer.param_groups)
        if not stepped.isdisjoint(map(id, tensors)):
            stepped.clear()
        is_first = not stepped
        stepped.update(map(id, tensors))
        return is_first

    def saved_members(self, group: Group) -> Group:
        """Name each piece after its parameters, since its state fits only the same cut of them."""
        members = {key: group[key] for key in ("param_names", "param_shapes")}
        label = f"{group['name']} ({zlib.crc32(repr(members).encode()):x})"
        return {
            "param_names": [f"piece {index} of {label}" for index in range(len(group["params"]))],
            "param_shapes": [tuple(piece.shape) for piece in group["params"]],
        }

    @contextlib.contextmanager
    def other_weights(
        self, optimizer: Optimizer, change: AbstractContextManager[None]
    ) -> Iterator[None]:
        wrappers: list[Any] = [each for each in layers(optimizer) if _is_engines(each)]
        if not wrappers:
            raise ConfigError(
                "DeepSpeed keeps the model's weights apart from the optimizer's, and only its "
                "engine can replace them. Use hydra_optim.eval_weights(engine.optimizer)."
            )
        engine = wrappers[0]
        with contextlib.ExitStack() as stack:
            stack.callback(_copy_to_model, engine)
            if hasattr(engine, "update_lp_params"):
                stack.enter_context(change)
            else:  # stage 3, whose groups are empty between steps
                private_api.check("zero3_weights")
                engine._set_fp32_optimizer_param_groups()
                try:
                    stack.enter_context(change)
                finally:
                    engine._clear_fp32_optimizer_param_groups()
            _copy_to_model(engine)
            yield


def can_clip_for_us(clip: GradClip) -> bool:
    """Whether DeepSpeed's `gradient_clipping` can take the place of the run's `norm`."""
    is_plain = clip.norm_type == 2 and not (clip.skip_above_sigma or clip.max_skips)
    return is_plain and clip.norm not in (None, math.inf)


def _is_recounted(group: Group) -> bool:
    return "param_names" in group and len(group["param_names"]) != len(group["params"])


def _have(weights: Iterable[Tensor], mark: str) -> bool:
    if "deepspeed" not in sys.modules:
        return False
    private_api.check("zero_marks")
    return any(hasattr(weight, mark) for weight in weights)


def _is_engines(layer: object) -> bool:
    return ("deepspeed", "DeepSpeedOptimizer") in lineage(type(layer))


def _copy_to_model(engine: Any) -> None:
    if hasattr(engine, "update_lp_params"):
        engine.update_lp_params()
        return
    engine._partition_all_parameters()
    for index in range(len(engine.fp16_groups)):
        engine._reassign_or_swap_out_partitioned_parameters(index)
    engine._post_step(set())
