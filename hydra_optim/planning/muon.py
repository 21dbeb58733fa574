"""Which parameters a Muon orthogonalises, as which matrices, and where the others go."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from hydra_optim.config.errors import ConfigError, some
from hydra_optim.config.parsing import mistake
from hydra_optim.config.schema import Rule
from hydra_optim.planning.planned import Split
from hydra_optim.planning.rules import MAIN, Outcome, stack
from hydra_optim.planning.targets import Target
from hydra_optim.selection.model.inventory import ParameterInfo
from hydra_optim.selection.model.patterns import lineage

Shape = tuple[int, ...]

FALLBACK = "use_fallback"
_NARROWEST, _LARGEST_ASPECT = 4, 128
_OUTPUTS_FIRST = nn.Linear | nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase
_OUTPUTS_SECOND = nn.Embedding | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
_TIMMS_NAME = {
    "original": "original",
    "match_rms_adamw": "match_rms_adamw",
    "spectral_unclamped": "rms_to_rms",
}
"""timm's name for each value of torch's `adjust_lr_fn`."""
_BETAS = ("momentum", "beta1", "beta2")


def why_timm_falls_back(shape: Sequence[int]) -> str | None:
    """Why timm's Muon gives a tensor of this shape to its own AdamW. None if it does not."""
    if sum(size > 1 for size in shape) < 2:
        return "it is not a matrix"
    if 1 in shape[:2]:
        return "one of its first two axes has size 1"
    short, long = sorted((shape[0], math.prod(shape[1:])))
    if short < _NARROWEST:
        return f"it has a side under {_NARROWEST}"
    if long > _LARGEST_ASPECT * short:
        return f"one side is over {_LARGEST_ASPECT} times the other"
    return None


def is_stack(info: ParameterInfo) -> bool:
    """Whether it holds a matrix for each expert: it has three axes, and is no convolution's."""
    fits = len(info.shape) == 3 and info.shape[0] > 1 and min(info.shape[1:]) >= _NARROWEST
    return fits and not any(map(_is_convolution, info.owners))


def _is_convolution(module: nn.Module) -> bool:
    return hasattr(module, "kernel_size") or "conv" in type(module).__name__.lower()


def shape_factor(is_timms: bool, options: Mapping[str, Any], rows: float, columns: float) -> float:
    """What `adjust_lr_fn` multiplies the lr by. Raises a KeyError for a value that we lack."""
    name = options["adjust_lr_fn"]
    if not is_timms:
        name = _TIMMS_NAME[name or "original"]
    factors = {
        "original": max(1, rows / columns) ** 0.5,
        "match_rms_adamw": 0.2 * max(rows, columns) ** 0.5,
        "rms_to_rms": (rows / columns) ** 0.5,
    }
    if options.get("algo") == "adamuon":
        del factors["original"]
        factors |= {"match_rms_adamw": 0.2 * (rows * columns) ** 0.5, "rsqrt_in": columns**-0.5}
    return float(factors[name]) if name else 1.0


def update_scale(
    target: Target, options: Mapping[str, Any], out_features: float, in_features: float
) -> float:
    """The factor by which this Muon multiplies a matrix's orthogonalised update.

    Both classes take axis 0 for the outputs, whatever the layer does with it. AdaMuon also rescales
    each element. Its factor is the one that gives an orthogonal matrix the same Frobenius norm.

    Args:
        options: The group's, which win over the target's arguments.
    """
    settings = {name: _setting(target, options, name) for name in ("adjust_lr_fn", "algo")}
    try:
        factor = shape_factor(target.traits.has_own_adamw, settings, out_features, in_features)
    except KeyError:
        fix = f"we do not know how {target.name} scales by this. Use match_rms_adamw."
        raise mistake(f"{target.key}.adjust_lr_fn", settings["adjust_lr_fn"], fix) from None
    if settings["algo"] != "adamuon":
        return factor
    is_normalised = settings["adjust_lr_fn"] == "match_rms_adamw"
    norm = 1 if is_normalised else math.sqrt(out_features * in_features)
    return factor * norm / math.sqrt(min(out_features, in_features))


def _setting(target: Target, options: Mapping[str, Any], name: str) -> Any:
    default = getattr(target.signature.get(name), "default", None)
    return options.get(name, target.arguments.get(name, default))


class Router:
    """Corrects what the rules give a parameter by what Muon would do with its shape."""

    def __init__(self, rules: Mapping[str, Rule], targets: Mapping[str, Target]) -> None:
        self._rules, self._targets = rules, targets
        self._known: dict[tuple[Outcome, str | None, Split | None], Outcome] = {}
        self._on_vectors: dict[str, list[str]] = {}

    def route(self, info: ParameterInfo, outcome: Outcome) -> Outcome:
        target, splitter = self._targets[outcome.optimizer], outcome.winners.get("split")
        if outcome.frozen or not (target.traits.steps_each_matrix or splitter):
            return outcome
        split = None
        if splitter and len(info.shape) < 2:  # a rule that names a layer also takes its bias
            self._on_vectors.setdefault(splitter, []).append(info.name)
        elif splitter and self._rules[splitter].split != 1:
            split = self._split(info, outcome, splitter)
        reason = None if split else self._why_not(_matrix_shape(info, target), outcome)
        if (case := (outcome, reason, split)) not in self._known:
            self._known[case] = self._routed(info.name, *case)
        return self._known[case]

    def check(self) -> list[str]:
        """Call it after all routing. Returns a warning for each rule whose Muon takes nothing."""
        outcomes = self._known.values()
        splitters = {outcome.winners["split"] for outcome in outcomes if outcome.split}
        for name, vectors in self._on_vectors.items():
            if name not in splitters and (parts := self._rules[name].split) != 1:
                fix = f"no Muon steps {some(vectors)}. Select the matrix, or remove the key."
                raise mistake(f"group.{name}.split", parts, fix)
        used = {outcome.optimizer for outcome in outcomes}
        idle = {given.optimizer: why for given, why, _ in self._known if why}
        return [
            f"group.{name}: Muon takes none of these parameters, so the main optimizer trains them "
            f"all. One is left out because {why}. Select other parameters, or remove the rule."
            for name, why in idle.items()
            if name not in (MAIN, *used) and not self._rules[name].optional
        ]

    def _why_not(self, shape: Shape, outcome: Outcome) -> str | None:
        traits = self._targets[outcome.optimizer].traits
        if not traits.steps_each_matrix:
            return None
        if not traits.has_own_adamw:
            return None if len(shape) == 2 else "torch's Muon takes only two axes"
        return f"{FALLBACK} is set" if outcome.options.get(FALLBACK) else why_timm_falls_back(shape)

    def _routed(
        self, name: str, given: Outcome, reason: str | None, split: Split | None
    ) -> Outcome:
        target, main = self._targets[given.optimizer], self._targets[MAIN]
        # To the class, false is the same as unset, and a stored group must not gain a key.
        options = {key: value for key, value in given.options.items() if key != FALLBACK or value}
        kept = dataclasses.replace(given, options=options, split=split)
        if reason is None:
            return kept
        stays = FALLBACK in given.options or main.traits.steps_each_matrix
        if target.traits.has_own_adamw and stays:
            inner = "NAdamW" if _setting(target, options, "nesterov") else "AdamW"
            scale = _setting(target, options, "fallback_lr_scale")
            rate = "" if scale in (None, 1) else f" at {scale:g} × the lr"
            return dataclasses.replace(
                kept, not_on_muon=f"on Muon's own {inner}{rate}, as {reason}"
            )
        if main.traits.steps_each_matrix and not main.traits.has_own_adamw:
            fix = (
                f"this class takes only tensors of two axes, and {name} has another shape. Make "
                "AdamW the main optimizer, and give Muon a rule, as group=muon does."
            )
            raise mistake(f"{main.key}._target_", main.path, fix)
        rules = {hit.rule: _for_main(self._rules[hit.rule], main) for hit in given.hits}
        hits = tuple(hit._replace(passed_on=hit.rule == given.optimizer) for hit in given.hits)
        moved = stack(name, hits, False, rules, self._targets)
        return dataclasses.replace(moved, not_on_muon=f"on the main optimizer, as {reason}")

    def _split(self, info: ParameterInfo, outcome: Outcome, rule: str) -> Split:
        parts, target = self._rules[rule].split, self._targets[outcome.optimizer]

        def refusal(fix: str) -> ConfigError:
            return mistake(f"group.{rule}.split", parts, fix)

        if not target.traits.steps_each_matrix:
            raise refusal(
                f"no Muon steps {info.name}, which is on {target.name}. Give it timm's or torch's "
                "Muon, as group=muon does, or exclude it from this rule."
            )
        axes = _output_axes(info, outcome)
        splits = [Split(parts if isinstance(parts, int) else tuple(parts), axis) for axis in axes]
        if not (fitting := [split for split in splits if split.sizes(info.shape)]):
            outputs = " or ".join(str(info.shape[axis]) for axis in axes)
            raise refusal(
                f"{info.name}, of shape {list(info.shape)}, has {outputs} outputs. Give a number "
                "that divides them, or sizes that sum to them."
            )
        # Square slices of a plain matrix are those of a fused attention layer.
        square = [s for s in fitting if set(s.sizes(info.shape) or ()) == {min(info.shape)}]
        [split, *others] = square if square and len(info.shape) == 2 else fitting
        if others:
            raise refusal(
                f"it is not known which axis of {info.name}, of shape {list(info.shape)}, has the "
                f"outputs. Give this rule a fan_in_axis: {axes[0]} for x @ W, or {axes[1]} for "
                "F.linear(x, W)."
            )
        for size in split.sizes(info.shape) or ():
            sliced = tuple(size if axis == split.axis else n for axis, n in enumerate(info.shape))
            if reason := self._why_not(sliced[-len(_matrix_shape(info, target)) :], outcome):
                raise refusal(
                    f"Muon would not take the slice {list(sliced)} of {info.name}, as {reason}. "
                    "Split it otherwise, or exclude it from this rule."
                )
        return split


def _matrix_shape(info: ParameterInfo, target: Target) -> Shape:
    """The shape that the class is shown. torch's Muon refuses a stack when it is built."""
    return info.shape[1:] if target.traits.has_own_adamw and is_stack(info) else info.shape


def _output_axes(info: ParameterInfo, outcome: Outcome) -> tuple[int, ...]:
    """The one axis that has the outputs or, if nothing tells, the two that may."""
    owner, ndim = info.owners[0], len(info.shape)
    if isinstance(owner, _OUTPUTS_SECOND) or ("transformers", "Conv1D") in lineage(type(owner)):
        return (1,)
    if isinstance(owner, _OUTPUTS_FIRST) or (ndim > 2 and not is_stack(info)):
        return (0,)
    if isinstance(inputs_first := getattr(owner, "is_transposed", None), bool):
        return (ndim - 1,) if inputs_first else (ndim - 2,)  # so transformers marks its experts
    inputs = {axis % ndim for axis in outcome.fan_in_axis or ()}
    return tuple(axis for axis in (ndim - 2, ndim - 1) if axis not in inputs) or (0,)


def _for_main(rule: Rule, main: Target) -> Rule:
    """The rule without what it says to Muon. Its factors, freezes and schedules still hold."""
    if rule.optimizer is not None:
        return dataclasses.replace(rule, optimizer=None, options=None, option_schedules=None)
    options = {name: value for name, value in (rule.options or {}).items() if main.takes(name)}
    curves = {
        name: curve
        for name, curve in (rule.option_schedules or {}).items()
        if main.takes(name) or (name in _BETAS and main.takes("betas"))
    }
    return dataclasses.replace(rule, options=options, option_schedules=curves)
