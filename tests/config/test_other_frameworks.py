"""Another framework's key warns if its setting is lost, and only then."""

import functools
import warnings

import pytest
import torch
import yaml
from omegaconf import OmegaConf

import hydra_optim
from hydra_optim import ConfigError, build_optimizer, build_scheduler
from tests.helpers import ADAMW, model_of, unit_step
from tests.schedules.helpers import one_warning

pytestmark = pytest.mark.filterwarnings("error::hydra_optim.OptimWarning")

TEMPLATE = "scheduler: {_target_: torch.optim.lr_scheduler.ReduceLROnPlateau, _partial_: true}"
SAM2 = """
optimizer: {_target_: torch.optim.AdamW}
amp: {enabled: true}
gradient_clip: {_target_: training.optimizer.GradientClipper, max_norm: 0.1}
param_group_modifiers: [{_target_: training.optimizer.layer_decay_param_modifier}]
options:
  lr: [{scheduler: {start_value: "${scratch.base_lr}", end_value: "${divide:1,10}"}}]
"""


def config(text, wrap=OmegaConf.create):
    return wrap({"optimizer": ADAMW} | yaml.safe_load(text))


def build_both(cfg):
    return build_scheduler(build_optimizer(model_of({"a": [1]}), cfg), cfg, 10)


@pytest.mark.parametrize(
    ("text", "ours"),
    [
        (TEMPLATE, "schedule"),
        (f"{TEMPLATE}\nschedule: {{kind: constant}}", "schedule"),
        ("scheduler: {type: WarmupDecayLR, params: {warmup_num_steps: '${no}'}}", "schedule"),
        ("scheduler: cosine", "schedule"),
        ("lr_scheduler: {_name: inverse_sqrt, warmup_updates: 4000}", "schedule"),
        ("param_scheduler: [{type: LinearLR}]", "schedule"),
        ("optim: {sched: {name: CosineAnnealing}}", "schedule"),
        ("sched: cosine\nwarmup_epochs: 5", "schedule.kind"),
        ("SOLVER: {LR_SCHEDULER_NAME: WarmupMultiStepLR}", "schedule.kind"),
        ("warmup_ratio: 0.1\nlr_scheduler_type: constant", "schedule.warmup"),
        ("lr_warmup_scheduler: {_target_: my.Warmup, steps: 5}", "schedule.warmup"),
        ("train: {num_warmup_steps: 5}", "schedule.warmup"),
        ("TRAIN: {LR_SCHEDULER: {NAME: cosine}}", "schedule"),
        ("learningRateSchedule: cosine", "schedule"),
    ],
)
def test_a_schedule_is_lost_only_if_our_scheduler_runs_without_one(text, ours):
    cfg = config(text)
    optimizer = build_optimizer(model_of({"a": [1]}), cfg)
    with one_warning(f"stay constant: {text.partition(':')[0]}.* as {ours},"):
        build_scheduler(optimizer, cfg, 10)
    build_both(OmegaConf.merge(cfg, {"schedule": {"kind": "cosine"}}))


@pytest.mark.parametrize(
    ("text", "ours"),
    [
        ("momentum_schedule: {kind: cosine, start: 0.85, end: 0.95}", "option_schedules.momentum"),
        ("momentum_config: {policy: cyclic}", "option_schedules.momentum"),
        ("train: {warmup_momentum: 0.8}", "option_schedules.momentum"),
        ("weight_decay_scheduler: {_target_: my.Cosine}", "weight_decay_schedule"),
        ("wd_schedule: cosine", "weight_decay_schedule"),
        ("optim: {weight_decay_end: 0.4}", "weight_decay_schedule"),
    ],
)
def test_an_lr_schedule_does_not_make_up_for_another_values(text, ours):
    with one_warning(f"stay constant: {text.partition(':')[0]}.* as {ours},"):
        build_both(config(f"{text}\nschedule: {{kind: cosine}}"))
    presets = OmegaConf.to_container(hydra_optim.compose("schedule=cosine"), resolve=True)
    with one_warning(f"stay constant: {text.partition(':')[0]}.* as {ours},"):
        build_both(OmegaConf.merge(presets, OmegaConf.create(text)))


RULE = "group: {slow: {select: all, lr_mult: 0.1}}"
COSINE = "[{scheduler: {_target_: fvcore.common.param_scheduler.CosineParamScheduler}}]"
FLAT = "[{scheduler: {_target_: fvcore.common.param_scheduler.ConstantParamScheduler, value: 1}}]"


@pytest.mark.parametrize(
    ("text", "ours"),
    [
        (f"options: {{lr: {COSINE}, weight_decay: {FLAT}}}\n{RULE}", "schedule"),
        (
            f"options: {{weight_decay: {COSINE}}}\nschedule: {{kind: linear}}",
            "weight_decay_schedule",
        ),
        (f"{TEMPLATE}\n{RULE}", "schedule"),
    ],
)
def test_a_rule_does_not_make_up_for_a_schedule(text, ours):
    with one_warning(f"{text.partition(':')[0]} is not a key of hydra_optim.* as {ours},"):
        build_both(config(text))


def test_the_templates_scheduler_after_hydra_has_made_it_a_partial():
    partial = functools.partial(torch.optim.lr_scheduler.StepLR, step_size=1)
    with one_warning("scheduler is not a key of hydra_optim"):
        build_both({"optimizer": functools.partial(torch.optim.Adam), "scheduler": partial})


@pytest.mark.parametrize(
    ("text", "ours"),
    [
        ("paramwise_cfg: {custom_keys: {backbone: {lr_mult: 0.1}}}", "rules under group"),
        ("optim_param_groups: {encoder: {lr: 0.1}}", "rules under group"),
        ("layer_decay: 0.75", "with layer_decay"),
        ("SOLVER: {BIAS_LR_FACTOR: 2}", "with lr_mult"),
        ("clip_grad: {max_norm: 1}", "grad_clip.norm"),
        ("SOLVER: {CLIP_GRADIENTS: {ENABLED: true}}", "grad_clip.norm"),
        ("learning_rate: 5e-5\noptimizer: {_target_: torch.optim.AdamW}", "optimizer.lr"),
        ("opt_betas: [0.9, 0.95]", "optimizer.betas"),
    ],
)
@pytest.mark.parametrize("wrap", [dict, OmegaConf.create])
def test_what_only_the_optimizers_builder_could_do(text, ours, wrap):
    with one_warning(f"^{text.partition(':')[0]}.* {ours}"):
        build_both(config(text, wrap))


def test_sam2s_block_gets_a_warning_for_each_part():
    with warnings.catch_warnings(record=True, action="always") as caught:
        build_both(config(SAM2))
    found = {str(w.message).split()[0]: str(w.message) for w in caught}
    assert len(caught) == 3
    assert "grad_clip" in found["gradient_clip"]
    assert "group" in found["param_group_modifiers"].partition(" ")[2]
    assert "schedule" in found["options"]


@pytest.mark.parametrize(
    "text",
    [
        "ema: {decay: 0.999}\nprecision: bf16\ntrainer: {gradient_clip_val: 1}\nlr: 0.1",
        "scheduler: {_target_: diffusers.DDPMScheduler, beta_schedule: linear}",
        "scheduler: slurm\noptions: {verbose: true, lr: 1}",
        "scheduler: null\nlayer_decay: 1.0\nwarmup_steps: 0\nparamwise_cfg: {}\nclip_grad: null",
        "scheduler: ${nope}\nlr_scheduler: ???\nSOLVER: ${oc.env:NOPE}\nlayer_decay: ${a:b}",
        "scheduler: {name: '${nope}', other: ['???', '${nope}']}\noptim: 3\ntraining: [1]",
        "SOLVER: {BIAS_LR_FACTOR: 1.0, CLIP_GRADIENTS: {ENABLED: false, CLIP_VALUE: 1}}",
        "SOLVER: {BIAS_LR_FACTOR: 2}\ngroup: {fast: {select: all, lr_mult: 2}}",
        "gradient_clip: {max_norm: 1}\ngrad_clip: {norm: 1}",
        "momentum_schedule: {start: 0.996, end: 1.0}\nteacher_momentum_schedule: cosine",
        "momentum_schedule: cosine\nema: {decay: 0.9}\nscale: 2",
        "momentum_schedule: ${nope}\nbeta_schedule: linear\nkl_warmup_steps: 5\ntrain: ???",
        "weight_decay_end: 0.4\nweight_decay_schedule: {kind: cosine, end_ratio: 2}",
        "momentum_schedule: cosine\noption_schedules: {beta1: {points: [[0, 0.8], [5, 0.9]]}}",
        f"options: {{lr: {FLAT}}}\n{RULE}",
        f"options: {{lr: {COSINE}}}\ngroup: {{a: {{select: all, schedule: {{kind: cosine}}}}}}",
    ],
)
@pytest.mark.parametrize("wrap", [dict, OmegaConf.create])
def test_an_apps_own_keys_stay_quiet(text, wrap):
    build_both(config(text, wrap))


@pytest.mark.parametrize(
    "text",
    [
        "max_grad_norm: 1.0",
        "training: {max_norm: 1}",
        "clip_max_norm: 1",
        "train: {grad_norm_clip: 1}",
    ],
)
def test_a_plain_limit_warns_once_the_gradients_exceed_it(text):
    model = model_of({"a": [4]})
    optimizer = build_optimizer(model, config(text))
    unit_step(model, optimizer, gradient=0.5)  # a norm of 1, as if the loop had clipped
    with one_warning(r"norm is 6\. Set grad_clip.norm=1"):
        for _ in range(4):
            unit_step(model, optimizer, gradient=3.0)


@pytest.mark.parametrize(
    "text", ["clip_grad: 1\nclip_mode: value", "clip_grad_value: 1\nclip_range: 0.2\nmax_norm: 1"]
)
def test_another_limit_says_nothing_of_the_norm(text):
    model = model_of({"a": [4]})
    unit_step(model, build_optimizer(model, config(text)))


@pytest.mark.parametrize(
    ("cfg", "pattern"),
    [
        ({"optim_wrapper": {"optimizer": ADAMW}}, "Pass cfg.optim_wrapper"),
        (
            {"optimizer": {"_component_": "torch.optim.AdamW"}},
            "_component_.*name the class under _target_",
        ),
    ],
)
def test_an_optimizer_in_another_layout_is_refused_with_the_fix(cfg, pattern):
    with pytest.raises(ConfigError, match=pattern):
        build_both(cfg)
