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
"""This duration stays text. A schedule may be parsed twice, and 1.0 is refused as ambiguous."""

TIMED_KEYS = ("schedule", "freeze_until", "freeze_from")
"""The keys of a rule that move its lr. Only a scheduler can carry them out."""

CURVE_KEYS = ("weight_decay_schedule", "option_schedules")
"""The keys of a rule, and of the run, by which a scheduler moves other values."""

DECAYING_KINDS = ("linear", "cosine", "poly", "wsd")
"""The kinds that reach their floor as the run ends."""

SCHEDULE_KINDS = (
    *("constant", *DECAYING_KINDS, "inverse_sqrt", "multistep", "plateau", "stages", "curve"),
)

WARMUP_RAMPS = {"t/w": (0, 0), "(t+1)/w": (1, 0), "(t+1)/(w+1)": (1, 1), "t/(w-1)": (0, -1)}
"""What each formula adds to the step `t` and to the length `w` of the warm-up."""

_BETWEEN = ("linear", "cosine", "exponential", "step")


def _option(default: Any = None, **checks: Any) -> Any:
    return field(default=default, metadata=checks)


@dataclass
class Selector:
    """Says which parameters a rule applies to.

    A parameter must match every key that is set. A list under one key gives alternatives, of which
    one must match. `Selector()` takes all parameters.

    >>> matrices = Selector(role=["vision"], min_ndim=2, exclude=Selector(name=["*.pos_embed"]))
    """

    name: list[str] | None = None
    """Shell globs that match the whole dotted name, or the path of a module that holds it."""
    contains: list[str] | None = None
    """Plain substrings of the name."""
    regex: list[str] | None = None
    """Patterns for `re.search` on the name."""
    module: list[str] | None = None
    """The class of the module that owns the parameter, or a base, such as `"LayerNorm"`."""
    min_ndim: int | None = _option(min=0)
    """The parameter has at least this many dimensions."""
    max_ndim: int | None = _option(min=0)
    """The parameter has at most this many dimensions."""
    blocks: list[str] | None = None
    """Indices or slices into each stack of repeated blocks. `"-4:"` takes the last four."""
    role: list[str] | None = None
    """Built-in roles, such as `"head"` or `"vision"`, or those of the config's `roles`."""
    from_model: list[str] | None = None
    """Methods or attributes of the model that give parameters or `name` patterns."""
    keywords_from_model: list[str] | None = None
    """Methods or attributes of the model that give substrings of names, as for `contains`."""
    any: list[Selector] | None = None
    """Selectors, one of which must match."""
    exclude: Selector | None = None
    """A selector that must not match."""


@dataclass
class Curve:
    """A value that changes over the run. Give either `points` or `function`."""

    points: list[Any] | None = _option(points=True)
    """Pairs of a duration and a value, in order. Outside them, the nearest value holds."""
    between: str = _option("linear", choices=_BETWEEN)
    """How the value goes from point to point: `linear`, `cosine`, `exponential` or `step`."""
    function: Any = _option(function=True)
    """A `function(step, total_steps)`, its dotted path, or a mapping with `_target_`."""


@dataclass
class Stage:
    """One part of a schedule of kind `stages`, in which several schedules run in a row.

    >>> stages = [Stage("80%", Schedule("constant")), Stage("20%", Schedule("linear"))]
    >>> schedule = Schedule("stages", stages=stages)
    """

    steps: Duration | None = None
    """The stage's length. The last stage may leave it unset, and then takes the rest of the run."""
    schedule: Schedule = MISSING
    """The stage's own schedule. It starts from the peak, and its shares are of this stage."""


@dataclass
class Schedule:
    """How the lr, or the weight decay, changes over the run.

    The *peak* is the value that the optimizer and the rules give a group. A warm-up rises to the
    peak, and the value then moves towards a *floor*, in the shape that `kind` names.

    A duration is a number of steps (`500`), a share of the run (`0.05` or `"5%"`), or a number of
    epochs (`"5 epochs"`).

    >>> schedule = Schedule("cosine", warmup="5 epochs", end_ratio=0.01)
    """

    kind: str = field(metadata={"choices": SCHEDULE_KINDS})
    """The shape after the warm-up: `constant`, `linear`, `cosine`, `poly`, `wsd` (constant, then
    a final fall), `inverse_sqrt`, `multistep`, `plateau`, `stages` or `curve`."""
    warmup: Duration = 0
    """How long the value takes to rise to the peak."""
    warmup_method: str = _option("linear", choices=("linear", "constant", "follow"))
    """`linear` rises to the peak. `constant` stays at the starting value. `follow` rises at every
    step, towards the value that the shape has at that step."""
    start_ratio: float | None = _option(min=0)
    """Where the warm-up starts, as a share of the peak. By default it starts at the floor."""
    end_ratio: float | None = _option(min=0)
    """The floor as a share of the peak, so that groups keep their ratios. The default is 0."""
    min_lr: float | None = _option(min=0)
    """One floor for all groups, instead of `end_ratio`. It is never above a group's peak."""
    mult_above_min: bool = False
    """If true, the rules' multipliers scale only the part of the lr that lies above `min_lr`."""
    extend: Duration = _option(0, signed=True)
    """Added to the length of the decay. With -1, the run's last step is on the floor."""
    cycles: int = _option(1, min=1)
    """How many times the schedule runs, each time with its warm-up, within the same length."""
    power: float | None = _option(above=0)
    """For `poly`: the exponent. The default is 1."""
    cooldown: Duration | None = None
    """For `wsd`: the length of the final fall."""
    milestones: list[Duration] | None = None
    """For `multistep`: the points of the run at which the value is multiplied by `gamma`."""
    gamma: float | None = _option(above=0)
    """For `multistep` and `plateau`: the factor of each drop. The default is 0.1."""
    mode: str | None = _option(choices=("min", "max"))
    """For `plateau`: `min`, the default, if a lower metric is better, or else `max`."""
    patience: int | None = _option(min=0)
    """For `plateau`: how many metrics may fail to improve before a drop. The default is 10."""
    stages: list[Stage] | None = None
    """For `stages`: the schedules that run one after another."""
    timescale: Duration | None = None
    """For `inverse_sqrt`: the `s` in `sqrt(s / (s + steps since the warm-up))`. The default is
    the length of the warm-up, or 10,000 steps if there is none."""
    warmup_ramp: str = _option("t/w", choices=tuple(WARMUP_RAMPS))
    """How much of the rise is done after `t` steps of a warm-up of `w` steps. The other choices
    are `(t+1)/w`, `(t+1)/(w+1)` and `t/(w-1)`."""
    decay_from_start: bool = False
    """If true, the decay begins at step 0, and not when the warm-up ends. `inverse_sqrt` then
    holds the peak until `timescale`."""
    every: Duration | None = None
    """The value changes only once in this duration. `"1 epoch"` gives one lr for each epoch."""
    cooldown_shape: str = _option("linear", choices=("linear", "cosine", "one_minus_sqrt"))
    """For `wsd`: the shape of the final fall, `linear`, `cosine` or `one_minus_sqrt`."""
    count_from: int = _option(0, min=0, max=1)
    """The number of the first step. Use 1 to match a loop that steps its scheduler first."""
    own_clock: bool = False
    """If true, your loop steps the scheduler when it likes, and durations count those calls."""
    points: list[Any] | None = _option(points=True)
    """For `curve`: pairs of a duration and a share of the peak, in order."""
    between: str = _option("linear", choices=_BETWEEN)
    """For `curve`: the line between two points, `linear`, `cosine`, `exponential` or `step`."""
    function: Any = _option(function=True)
    """For `curve`, instead of `points`: a `function(step, total_steps)` that gives the share of
    the peak, its dotted path, or a mapping with `_target_`."""
    drop_every: Duration | None = None
    """For `multistep`, instead of `milestones`: the value drops each time this has passed."""


@dataclass
class Rule:
    """Selects parameters and says what happens to them.

    Several rules may match one parameter. All their multipliers apply. Where they set the same
    value, the last rule in the config wins.

    >>> rule = Rule(select=Selector(role=["vision"]), lr_mult=0.1, freeze_until="5%")
    """

    select: Selector
    """The parameters that the rule applies to. In YAML, `all` selects every parameter."""
    exclude: Selector | None = None
    """Parameters to leave out, even if `select` matches them."""
    lr: float | None = _option(min=0)
    """The lr, in place of the optimizer's. Other rules' multipliers still apply to it."""
    weight_decay: float | None = _option(min=0)
    """The weight decay, in place of the optimizer's. Other rules' multipliers still apply."""
    lr_mult: float | None = _option(min=0)
    """Multiplies the lr."""
    weight_decay_mult: float | None = _option(min=0)
    """Multiplies the weight decay. With 0, these parameters get none."""
    lr_mult_from_model: str | None = None
    """The name of an attribute or method of the model that gives `{substring: lr factor}`."""
    layer_decay: float | None = _option(above=0)
    """Multiplies the lr once for each layer above the parameter, so early layers learn slower."""
    options: dict[str, Any] | None = None
    """Other options of the optimizer for these parameters, such as `betas`."""
    optimizer: Any = None
    """A separate optimizer for these parameters, written like `OptimConfig.optimizer`."""
    freeze: bool | None = None
    """True stops these parameters from training. False undoes any earlier freeze."""
    freeze_until: Duration | None = None
    """The parameters are frozen before this point of the run, such as `500` or `"5%"`."""
    freeze_from: Duration | None = None
    """The parameters are frozen from this point of the run on."""
    schedule: Schedule | None = None
    """Replaces the run's lr schedule for these parameters."""
    forbid: bool = False
    """If true, it is an error when a trainable parameter matches. It implies `optional`."""
    optional: bool = False
    """If true, the rule may match nothing, and it gives no warnings."""
    stacks: list[list[str]] | None = None
    """For `layer_decay`: the paths of modules, from the input to the output. The modules of one
    inner list run side by side."""
    weight_decay_schedule: Schedule | None = None
    """Replaces the run's `weight_decay_schedule` for these parameters."""
    option_schedules: dict[str, Curve] | None = None
    """Curves for options of the optimizer, such as `momentum`. Each replaces the run's curve."""
    independent_decay: bool | None = None
    """If true, the weight decay is not multiplied by the peak lr. It is itself the share that a
    weight loses in one step at that lr."""
    grad_clip: GradClip | None = None
    """Clips these parameters together, before the run's clipping. Every matching rule clips."""
    split: Any = _option(min=1, count_or_sizes=True)
    """For Muon: cuts a fused weight, such as `qkv`, into separate matrices along its outputs.
    Give the number of equal slices, or a list of their sizes."""
    fan_in_axis: list[int] | None = None
    """For `lr_transfer`: the input axes of an `nn.Parameter` that belongs to no known layer."""


@dataclass
class LookaheadConfig:
    """Lookahead (Zhang et al. 2019), around all optimizers of the config.

    It keeps a second, *slow* copy of the weights. Every `k` steps it *syncs*: the slow weights move
    towards the model's, and the model goes on from the slow weights.

    >>> lookahead = LookaheadConfig(k=6, alpha=0.5)
    """

    k: int | None = _option(min=1)
    """The number of steps between syncs. Lookahead is off until this is set."""
    alpha: float = _option(0.5, above=0, max=1)
    """The share of the way that the slow weights move towards the model's at a sync."""
    slow_init: str = _option("start", choices=("start", "first_sync"))
    """When the slow weights are first copied: `start` as in the paper, `first_sync` as in timm."""


@dataclass
class GradClip:
    """Gradient clipping. The optimizer does it in `step()`, so your loop need not.

    It covers the whole model or, in a `Rule`, the parameters of that rule.

    >>> grad_clip = GradClip(norm=1.0)
    """

    norm: float | None = _option(above=0, infinite=True)
    """Gradients are scaled down to this total norm. A step whose norm is not finite is skipped.
    With `inf`, such steps are still skipped, but nothing is clipped."""
    norm_type: float = _option(2.0, above=0, infinite=True)
    """The order of that norm. With `inf`, it is the size of the largest element."""
    value: float | None = _option(above=0)
    """The largest size of any one element of a gradient. It is applied after `norm`."""
    skip_above_sigma: float | None = _option(above=0)
    """Skips a step whose norm is this many standard deviations above the last 128 norms."""
    max_skips: int | None = _option(min=1)
    """After this many skipped steps in a row, `step()` raises a `FloatingPointError`."""

    @property
    def is_on(self) -> bool:
        """Whether the optimizer looks at the gradients at all, to clip them or to skip a step."""
        return any((self.norm, self.value, self.skip_above_sigma, self.max_skips))

    @property
    def limits(self) -> bool:
        """Whether gradients can be changed, and not only checked for a step to skip."""
        return self.value is not None or self.norm not in (None, math.inf)


@dataclass
class WeightAverage:
    """An exponential moving average (EMA) of the trainable weights, kept in fp32.

    The optimizer updates it in `step()`. Inside `eval_weights(optimizer)`, the model has it.

    >>> weight_average = WeightAverage(decay=0.999, warmup=True)
    """

    decay: Any = _option(min=0, below=1, or_curve=True)
    """The share of the old average that each update keeps, such as 0.999, or a curve of it. There
    is no average until this is set."""
    warmup: bool = False
    """If true, the decay at step n is at most (1 + n) / (10 + n), so early weights fade sooner."""
    every: int = _option(1, min=1)
    """The average is updated once in this many steps."""
    buffers: bool = True
    """If true, the running statistics of norm layers are averaged too."""


@dataclass
class LrTransfer:
    """Scales lrs and weight decays that were tuned on a narrower model, or at another batch size.

    The *base* is the run on which they were tuned. Give its model, its batch size, or both.
    """

    base_model: Any = None
    """The base's model: a module, a mapping with `_target_`, or the path of its plan.json."""
    base_batch_size: float | None = _option(above=0)
    """The base's batch size."""
    batch_size: float | None = _option(above=0)
    """This run's batch size, in the same unit. The adapters and train.py count it in examples."""

    @property
    def batch_ratio(self) -> float:
        if self.base_batch_size is None or self.batch_size is None:
            return 1.0
        return self.batch_size / self.base_batch_size


@dataclass
class OptimConfig:
    """A whole config, written in Python. A dict or a `DictConfig` with these keys works too.

    Only `optimizer` is required. The values are checked when the config is used, as by `resolve`.

    >>> import torch, hydra_optim
    >>> rule = Rule(select=Selector(name=["bias"]), lr=0.5)
    >>> cfg = OptimConfig(optimizer=torch.optim.SGD, group={"bias": rule})
    >>> hydra_optim.resolve(torch.nn.Linear(2, 2), cfg)["bias"].lr
    0.5
    """

    optimizer: Any
    """A mapping with `_target_`, an optimizer class, or a `functools.partial` of one."""
    group: dict[str, Rule] = field(default_factory=dict)
    """The rules, each under a name of your choice. They apply in this order."""
    roles: dict[str, Selector] = field(default_factory=dict)
    """Named selectors, which add to or replace the built-in roles."""
    lookahead: LookaheadConfig = field(default_factory=LookaheadConfig)
    """Lookahead, off by default."""
    grad_clip: GradClip = field(default_factory=GradClip)
    """Clipping, off by default."""
    schedule: Any = None
    """How the lr changes: a `Schedule`, or a mapping whose `_target_` is a torch scheduler."""
    weight_decay_schedule: Schedule | None = None
    """How the weight decay changes. A kind that decays, such as `cosine`, needs `end_ratio`."""
    weight_average: WeightAverage = field(default_factory=WeightAverage)
    """An average of the weights, off by default."""
    weight_rounding: str = _option("auto", choices=("auto", "stochastic", "master", "nearest"))
    """How bf16 and fp16 weights get updates that are too small for them: `stochastic` rounding,
    fp32 `master` copies, or `nearest`, which loses them. `auto` chooses for you."""
    option_schedules: dict[str, Curve] = field(default_factory=dict)
    """Curves for options of the optimizer, such as `momentum`."""
    lr_transfer: LrTransfer = field(default_factory=LrTransfer)
    """Scales values that were tuned on a smaller model or batch. It is off by default."""

    @property
    def average_in_effect(self) -> WeightAverage:
        """`weight_average`, with a constant decay taken to the power of `lr_transfer.batch_ratio`.

        For a curve, the scheduler does that at each step.
        """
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
    """A curve's function that was given as an object. Checkpoints store only its config key."""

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
