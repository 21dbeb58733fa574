"""The config language, as dataclasses.

The annotations stay within what OmegaConf accepts, so that the classes can be registered with
Hydra. What it cannot express (bounds, choices) is in each field's metadata, for `parsing.parse`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

from omegaconf import MISSING

MAX_RULES = 1000
MAX_NESTING = 32
MAX_REPEATED = 100_000
"""How many values a config's aliases and interpolations may stand for."""

Duration = int | float | str
"""A number of steps (`500`), a share of the run (`0.05`, `"5%"`), or epochs (`"5 epochs"`)."""

WHOLE_RUN = "100%"
"""Stays text in a schedule, which may be read more than once: 1.0 would be refused."""

TIMED_KEYS = ("schedule", "freeze_until", "freeze_from")
"""The keys of a rule that move its lr. Only a scheduler can carry them out."""

CURVE_KEYS = ("weight_decay_schedule", "option_schedules")
"""The keys of a rule, and of the run, by which a scheduler moves other values."""

DECAYING_KINDS = ("linear", "cosine", "poly", "wsd")
"""Those that reach their floor as the run ends."""

SCHEDULE_KINDS = (
    *("constant", *DECAYING_KINDS, "inverse_sqrt", "multistep", "plateau", "stages", "curve"),
)

WARMUP_RAMPS = {"t/w": (0, 0), "(t+1)/w": (1, 0), "(t+1)/(w+1)": (1, 1), "t/(w-1)": (0, -1)}
"""What each adds to `t` and to `w`."""

_BETWEEN = ("linear", "cosine", "exponential", "step")


def _option(default: Any = None, **checks: Any) -> Any:
    return field(default=default, metadata=checks)


@dataclass
class Selector:
    """Picks parameters. Keys combine with *and*; a list under one key means *or*.

    >>> matrices = Selector(role=["vision"], min_ndim=2, exclude=Selector(name=["*.pos_embed"]))
    """

    name: list[str] | None = None
    """Shell globs on the whole dotted name, or on a module path above it."""
    contains: list[str] | None = None
    """Plain substrings of the name."""
    regex: list[str] | None = None
    """Patterns for `re.search` on the name."""
    module: list[str] | None = None
    """Classes of the owning module: dotted paths, or bare names from its MRO."""
    min_ndim: int | None = _option(min=0)
    """The fewest dimensions."""
    max_ndim: int | None = _option(min=0)
    """The most dimensions."""
    blocks: list[str] | None = None
    """Python indices or slices over the block stack, such as `"-4:"`."""
    role: list[str] | None = None
    """Named selectors: built in, or from the config's `roles`."""
    from_model: list[str] | None = None
    """Methods or attributes of the model that give parameters or `name` patterns."""
    keywords_from_model: list[str] | None = None
    """Methods or attributes of the model that give substrings."""
    any: list[Selector] | None = None
    """Selectors, one of which must match."""
    exclude: Selector | None = None
    """A selector that must not match."""


@dataclass
class Curve:
    """A value for each step, by points or by a function."""

    points: list[Any] | None = _option(points=True)
    """Pairs of a duration and a value, in order. The first and the last value hold."""
    between: str = _option("linear", choices=_BETWEEN)
    """How the value goes from one point to the next."""
    function: Any = _option(function=True)
    """Instead of points: `function(step, total_steps)`, its dotted path, or a node."""


@dataclass
class Stage:
    """One part of a `stages` schedule.

    >>> stages = [Stage("80%", Schedule("constant")), Stage("20%", Schedule("linear"))]
    >>> schedule = Schedule("stages", stages=stages)
    """

    steps: Duration | None = None
    """Its length. Without one, the last stage takes the rest of the run."""
    schedule: Schedule = MISSING
    """Its shape, which starts from the peak again."""


@dataclass
class Schedule:
    """How a value moves over the run, between each group's own peak and a floor.

    >>> schedule = Schedule("cosine", warmup="5 epochs", end_ratio=0.01)
    """

    kind: str = field(metadata={"choices": SCHEDULE_KINDS})
    """The shape after warm-up."""
    warmup: Duration = 0
    """The length of the rise from the start to the peak."""
    warmup_method: str = _option("linear", choices=("linear", "constant", "follow"))
    """`constant` holds the start. `follow` rises at every step, to the shape's present value."""
    start_ratio: float | None = _option(min=0)
    """The start as a share of the peak. Unset, warm-up starts at the floor."""
    end_ratio: float | None = _option(min=0)
    """The floor as a share of the peak, which keeps the ratios between groups. Unset, 0."""
    min_lr: float | None = _option(min=0)
    """Instead of `end_ratio`: one floor for all groups, never above a group's peak."""
    mult_above_min: bool = False
    """Rules' multipliers scale only the part of the lr that lies above `min_lr`."""
    extend: Duration = _option(0, signed=True)
    """Added to the length of the decay. With -1, the run's last step is on the floor."""
    cycles: int = _option(1, min=1)
    """How often the whole shape, warm-up included, fits in the run."""
    power: float | None = _option(above=0)
    """`poly`: the exponent. Unset, 1."""
    cooldown: Duration | None = None
    """`wsd`: the length of the final fall."""
    milestones: list[Duration] | None = None
    """`multistep`: when the value drops."""
    gamma: float | None = _option(above=0)
    """`multistep`, `plateau`: the factor of each drop. Unset, 0.1."""
    mode: str | None = _option(choices=("min", "max"))
    """`plateau`: whether a better metric is lower or higher. Unset, `min`."""
    patience: int | None = _option(min=0)
    """`plateau`: how many metrics may fail to improve before a drop. Unset, 10."""
    stages: list[Stage] | None = None
    """`stages`: schedules that run one after another."""
    timescale: Duration | None = None
    """`inverse_sqrt`: the value halves in three times this. Unset, the warm-up, or else 10,000."""
    warmup_ramp: str = _option("t/w", choices=tuple(WARMUP_RAMPS))
    """How much of the rise is done after `t` steps of a warm-up of `w`."""
    decay_from_start: bool = False
    """The decay counts from step 0. `inverse_sqrt` then holds the peak until `timescale`."""
    every: Duration | None = None
    """The step is rounded down to a multiple of this, such as `"1 epoch"`."""
    cooldown_shape: str = _option("linear", choices=("linear", "cosine", "one_minus_sqrt"))
    """`wsd`: the shape of the final fall."""
    count_from: int = _option(0, min=0, max=1)
    """With 1, the first step has `t = 1`, as in a loop that steps its scheduler first."""
    own_clock: bool = False
    """The loop steps the scheduler when it likes, and all durations count those calls."""
    points: list[Any] | None = _option(points=True)
    """`curve`: pairs of a duration and a share of the peak, in order."""
    between: str = _option("linear", choices=_BETWEEN)
    """`curve`: how the share goes from one point to the next."""
    function: Any = _option(function=True)
    """`curve`, instead of points: `function(step, total_steps)`, its dotted path, or a node."""
    drop_every: Duration | None = None
    """`multistep`, instead of milestones: the value drops at each multiple of this."""


@dataclass
class Rule:
    """Selects parameters and says what happens to them. Rules stack, in the config's order.

    >>> rule = Rule(select=Selector(role=["vision"]), lr_mult=0.1, freeze_until="5%")
    """

    select: Selector
    """What the rule applies to; `all` for everything."""
    exclude: Selector | None = None
    """What it leaves out of that."""
    lr: float | None = _option(min=0)
    """Sets the base lr; the last matching rule wins."""
    weight_decay: float | None = _option(min=0)
    """Sets the base weight decay; the last matching rule wins."""
    lr_mult: float | None = _option(min=0)
    """Multiplies the lr; all matching rules apply."""
    weight_decay_mult: float | None = _option(min=0)
    """Multiplies the weight decay; all matching rules apply."""
    lr_mult_from_model: str | None = None
    """An attribute or method of the model that gives `{substring: lr factor}`."""
    layer_decay: float | None = _option(above=0)
    """Multiplies the lr by this, once for each layer above the parameter's own."""
    options: dict[str, Any] | None = None
    """Other per-group options of the optimizer, such as `betas`; the last rule wins."""
    optimizer: Any = None
    """An optimizer node: these parameters get their own instance, named after the rule."""
    freeze: bool | None = None
    """`true` takes the parameters out of training; `false` lifts any earlier freeze."""
    freeze_until: Duration | None = None
    """Frozen before this point of the run."""
    freeze_from: Duration | None = None
    """Frozen from this point of the run."""
    schedule: Schedule | None = None
    """Replaces the run's schedule for these parameters; the last rule wins."""
    forbid: bool = False
    """A trainable parameter that matches is an error. Implies `optional`."""
    optional: bool = False
    """The rule may match nothing, and warns of nothing."""
    stacks: list[list[str]] | None = None
    """For `layer_decay`: module paths in the order of depth. An inner list runs side by side."""
    weight_decay_schedule: Schedule | None = None
    """Replaces the run's for these parameters; the last rule wins."""
    option_schedules: dict[str, Curve] | None = None
    """Curves for options of the optimizer, such as `momentum`; for each, the last rule wins."""
    independent_decay: bool | None = None
    """The weight decay is the share that a weight loses in a step at its peak lr."""
    grad_clip: GradClip | None = None
    """Clips these parameters together, before the run's clipping; all matching rules apply."""
    split: Any = _option(min=1, count_or_sizes=True)
    """Muon takes slices of the outputs as matrices of their own: this many, or of these sizes."""
    fan_in_axis: list[int] | None = None
    """For `lr_transfer`: the axis, or axes, over which a bare parameter sums its inputs."""


@dataclass
class LookaheadConfig:
    """Lookahead (Zhang et al. 2019) around all optimizers.

    >>> lookahead = LookaheadConfig(k=6, alpha=0.5)
    """

    k: int | None = _option(min=1)
    """Steps between syncs. Unset, Lookahead is off."""
    alpha: float = _option(0.5, above=0, max=1)
    """How far the slow weights move towards the fast ones at a sync."""
    slow_init: str = _option("start", choices=("start", "first_sync"))
    """When the slow weights are first taken: `start` is the paper's, `first_sync` is timm's."""


@dataclass
class GradClip:
    """Gradient clipping over the whole model, inside `step()`.

    >>> grad_clip = GradClip(norm=1.0)
    """

    norm: float | None = _option(above=0, infinite=True)
    """The largest total norm. With `inf`, steps are only skipped, and never clipped."""
    norm_type: float = _option(2.0, above=0, infinite=True)
    """The order of that norm; `inf` for the largest element."""
    value: float | None = _option(above=0)
    """The largest size of any one element; applied after `norm`, if both are set."""
    skip_above_sigma: float | None = _option(above=0)
    """Skips a step whose norm lies this many deviations above those of the last 128 steps."""
    max_skips: int | None = _option(min=1)
    """After this many skipped steps in a row, an error is raised."""

    @property
    def is_on(self) -> bool:
        """Whether the norm is taken, to clip or to skip."""
        return any((self.norm, self.value, self.skip_above_sigma, self.max_skips))

    @property
    def limits(self) -> bool:
        """Whether gradients are really clipped."""
        return self.value is not None or self.norm not in (None, math.inf)


@dataclass
class WeightAverage:
    """An exponential average of the trainable weights, in fp32.

    >>> weight_average = WeightAverage(decay=0.999, warmup=True)
    """

    decay: Any = _option(min=0, below=1, or_curve=True)
    """How much of the average each move keeps: a number or a curve. Unset, there is no average."""
    warmup: bool = False
    """At step n the decay is at most (1 + n) / (10 + n), so that the first weights fade sooner."""
    every: int = _option(1, min=1)
    """The average moves at each n-th step."""
    buffers: bool = True
    """Norm layers' running statistics are averaged too."""


@dataclass
class LrTransfer:
    """The model and the batch size at which the config's values were tuned."""

    base_model: Any = None
    """A node with `_target_`, built on the meta device; a module; or the path of a plan.json."""
    base_batch_size: float | None = _option(above=0)
    """The batch size at the base."""
    batch_size: float | None = _option(above=0)
    """This run's, in the same unit. The adapters and the trainer know theirs, in examples."""

    @property
    def batch_ratio(self) -> float:
        if self.base_batch_size is None or self.batch_size is None:
            return 1.0
        return self.batch_size / self.base_batch_size


@dataclass
class OptimConfig:
    """The keys that the library reads.

    >>> import torch, hydra_optim
    >>> rule = Rule(select=Selector(name=["bias"]), lr=0.5)
    >>> cfg = OptimConfig(optimizer=torch.optim.SGD, group={"bias": rule})
    >>> hydra_optim.resolve(torch.nn.Linear(2, 2), cfg)["bias"].lr
    0.5
    """

    optimizer: Any
    """A Hydra node with `_target_`, an optimizer class, or a `functools.partial` of one."""
    group: dict[str, Rule] = field(default_factory=dict)
    """Rules by name."""
    roles: dict[str, Selector] = field(default_factory=dict)
    """Named selectors, which add to or replace the built-in roles."""
    lookahead: LookaheadConfig = field(default_factory=LookaheadConfig)
    """Lookahead, off by default."""
    grad_clip: GradClip = field(default_factory=GradClip)
    """Clipping, off by default."""
    schedule: Any = None
    """A `Schedule`, or a node whose `_target_` is a torch scheduler."""
    weight_decay_schedule: Schedule | None = None
    """How weight decay moves over the run; needs an `end_ratio`."""
    weight_average: WeightAverage = field(default_factory=WeightAverage)
    """An average of the weights, off by default."""
    weight_rounding: str = _option("auto", choices=("auto", "stochastic", "master", "nearest"))
    """How small updates reach bf16 and fp16 weights."""
    option_schedules: dict[str, Curve] = field(default_factory=dict)
    """Curves for options of the optimizer, such as `momentum`."""
    lr_transfer: LrTransfer = field(default_factory=LrTransfer)
    """Scales lrs and decays from a smaller model or batch, off by default."""

    @property
    def average_in_effect(self) -> WeightAverage:
        """A fixed decay is raised to the ratio of the batch sizes. The scheduler raises a curve."""
        average, ratio = self.weight_average, self.lr_transfer.batch_ratio
        is_moved = ratio != 1 and isinstance(average.decay, float)
        return replace(average, decay=average.decay**ratio) if is_moved else average

    @property
    def clips(self) -> bool:
        """Whether the run or one of its rules clips gradients."""
        return self.grad_clip.limits or any(rule.grad_clip for rule in self.group.values())

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Lightning pickles it into checkpoints, and an older one lacks the newer keys.
        vars(self).update(vars(OptimConfig(None)) | state)


class GivenFunction:
    """A curve's function that came as an object. What is stored has only its key."""

    def __init__(self, call: Callable[..., Any], key: str) -> None:
        self.call: Callable[..., Any] = call.call if isinstance(call, GivenFunction) else call
        self.key = key

    def __call__(self, step: float, total_steps: float | None) -> Any:
        return self.call(step, total_steps)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GivenFunction) and self.call == other.call

    def __repr__(self) -> str:
        return f"<{self.key}>"


class BareIndex(str):
    """An entry of `Selector.blocks` that came as a number, which YAML may have made of a slice."""

    @property
    def as_slice(self) -> str | None:
        """YAML 1.1 reads an unquoted `1:3` in base 60, as 63."""
        start, stop = divmod(int(self), 60)
        return f"{start}:{stop}" if 0 < start < stop else None


def block_slice(text: str) -> slice:
    """The slice that an entry of `Selector.blocks` stands for. Raises ValueError for others."""
    if re.fullmatch(r"\s*-?\d+\s*", text):
        index = int(text)
        return slice(index, index + 1 or None)
    bounds = [int(part) if part.strip() else None for part in text.split(":")]
    if len(bounds) not in (2, 3) or bounds[2:] == [0]:
        raise ValueError(f"not a slice: {text!r}")
    return slice(*bounds)


def stated(value: Any) -> Any:
    """A config as plain data without its defaults, so that a new field changes nothing stored."""
    if isinstance(value, list):
        return [stated(item) for item in value]
    if isinstance(value, dict):
        return {name: stated(item) for name, item in value.items()}
    if not is_dataclass(value):
        return repr(value) if isinstance(value, GivenFunction) else value
    given = (f.name for f in fields(value) if getattr(value, f.name) != f.default)
    return {name: stated(getattr(value, name)) for name in given}
