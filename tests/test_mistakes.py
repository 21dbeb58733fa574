"""Mistakes that people make. Each gets one short message: the key, the value and the likely fix."""

import functools
import math
import re
from copy import deepcopy

import pytest
import torch
import yaml
from omegaconf import OmegaConf

import hydra_optim
from hydra_optim import ConfigError
from tests.small_model import SmallModel, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::hydra_optim.OptimWarning")

ADAMW = {"_target_": "torch.optim.AdamW", "lr": 1e-3}
# A rule that would change the model, were it applied before the mistake is found.
FREEZE = {"fixed": {"select": {"name": "logit_scale"}, "freeze": True}}


def config(text):
    return {"optimizer": ADAMW, "group": FREEZE} | yaml.safe_load(f"{{{text}}}")


def optimizer(text):
    return config("") | {"optimizer": ADAMW | yaml.safe_load(f"{{{text}}}")}


def rules(text):
    return config("") | {"group": FREEZE | yaml.safe_load(f"{{{text}}}")}


def rule(text):
    return rules(f"r: {{select: {{name: head}}, {text}}}")


def select(text):
    return rules(f"r: {{select: {text}, lr_mult: 2}}")


def schedule(text):
    return config(f"schedule: {{{text}}}")


def assert_explained(error, *parts):
    message = str(error.value)
    assert [part for part in parts if part not in message] == [], message
    assert len(message) <= 300 and "\n" not in message, message


def cases(*rows):
    return [pytest.param(given, parts, id=" ".join(parts[:2])) for given, *parts in rows]


OPTIMIZER_MISTAKES = cases(
    (optimizer("lr: abc"), "optimizer.lr", "'abc'", "a number"),
    (optimizer("lr: '0,001'"), "optimizer.lr", "0,001", "with a point"),
    (optimizer("lr: 0,001"), "optimizer.lr", "0", "comma", "with a point"),
    (optimizer("lr: 1,5e-4"), "optimizer.lr", "1", "comma", "with a point"),
    (optimizer("lr: .nan"), "optimizer.lr", "nan", "finite"),
    (optimizer("lr: true"), "optimizer.lr", "True", "a number"),
    (optimizer("lr: -0.1"), "optimizer.lr", "-0.1", "maximize"),
    (optimizer("lr: [0.1, 0.01]"), "optimizer.lr", "[0.1, 0.01]", "a number"),
    (optimizer("lr: '1e-3 * 4'"), "optimizer.lr", "1e-3 * 4", "a number"),
    (optimizer("lr: '???'"), "optimizer.lr", "???", "missing"),
    (optimizer("lr: '${base_lr}'"), "optimizer.lr", "${base_lr}", "OmegaConf.create"),
    (optimizer("learning_rate: 0.1"), "optimizer.learning_rate", "0.1", "'lr'?"),
    (optimizer("wd: 0.1"), "optimizer.wd", "0.1", "'weight_decay'?"),
    (optimizer("weight-decay: 0.1"), "optimizer.weight-decay", "0.1", "'weight_decay'?"),
    (optimizer("momentum: 0.9"), "optimizer.momentum", "0.9", "AdamW does not take", "betas"),
    (optimizer("betas: 0.9"), "optimizer.betas", "0.9", "[0.9, 0.999]"),
    (optimizer("betas: '(0.9, 0.95)'"), "optimizer.betas", "(0.9, 0.95)", "[0.9, 0.999]"),
    (optimizer("betas: [0.9, 999]"), "optimizer.betas", "999", "at most 1"),
    (optimizer("betas: [0.9, 1]"), "optimizer", "1.0", "beta"),
    (optimizer("amsgrad: 1"), "optimizer.amsgrad", "1", "true or false"),
    (optimizer("fused: true, foreach: true"), "optimizer", "fused", "foreach"),
    (optimizer("params: []"), "optimizer.params", "[]", "Remove"),
    (optimizer("_target_: torch.optim.Adamw"), "optimizer._target_", "Adamw", "optim.AdamW'?"),
    (optimizer("_target_: AdamW"), "optimizer._target_", "'AdamW'", "'torch.optim.AdamW'?"),
    (optimizer("_target_: torch.nn.Linear"), "optimizer._target_", "Linear", "Optimizer"),
    (optimizer("_target_: torch.optim.adamw"), "optimizer._target_", "adamw", "optim.AdamW'?"),
    (optimizer("_target_: no_such_package.Opt"), "optimizer._target_", "no_such", "installed"),
    (optimizer("_target_: torch.optim.SGD, nesterov: true"), "optimizer", "nesterov", "momentum"),
    (config("optimizer: adamw"), "optimizer", "'adamw'", "compose('optimizer=adamw')"),
    (config("optimizer: {target: torch.optim.SGD}"), "optimizer", "'target'", "_target_"),
    (config("optimizer: null"), "optimizer is not set", "_target_"),
    (config("") | {"optimizer": torch.optim.SGD([torch.ones(1)])}, "optimizer", "SGD", "class"),
    (config("") | {"optimizer": functools.partial(torch.optim.SGD, lr=-1)}, "optimizer.lr", "-1"),
)

RULE_MISTAKES = cases(
    (rule("lr_mul: 2"), "group.r.lr_mul", "2", "'lr_mult'?"),
    (rule("lr_scale: 2"), "group.r.lr_scale", "2", "'lr_mult'?"),
    (rule("decay_mult: 0"), "group.r.decay_mult", "0", "'weight_decay_mult'?"),
    (rule("weight_decay_rate: 0"), "group.r.weight_decay_rate", "0", "'weight_decay'?"),
    (rule("requires_grad: false"), "group.r.requires_grad", "False", "'freeze'?"),
    (rule("betas: [0.9, 0.95]"), "group.r.betas", "0.95", "group.r.options"),
    (rule("lr_mult: 0,1"), "group.r.lr_mult", "0", "comma", "with a point"),
    (rule("lr_mult: 10x"), "group.r.lr_mult", "10x", "a number"),
    (rule("lr_mult: -1"), "group.r.lr_mult", "-1", "maximize"),
    (rule("lr_mult: .inf"), "group.r.lr_mult", "inf", "finite"),
    (rule("weight_decay: no"), "group.r.weight_decay", "False", "a number"),
    (rule("weight_decay: None"), "group.r.weight_decay", "'None'", "null"),
    (rule("lr: 0.1, lr_mult: 2"), "group.r", "lr=0.1", "lr_mult=2", "Keep one"),
    (rule("layer_decay: 0"), "group.r.layer_decay", "0", "above 0"),
    (rule("freeze: 100"), "group.r.freeze", "100", "freeze_until"),
    (rule("freeze: true, freeze_until: 5"), "group.r.freeze", "True", "Unset"),
    (rule("freeze_until: 1.0"), "group.r.freeze_until", "1.0", "'100%'"),
    (rule("freeze_until: 2 hours"), "group.r.freeze_until", "2 hours", "steps", "share", "epochs"),
    (rule("options: {weight_decy: 0}"), "group.r.options.weight_decy", "0", "'weight_decay'?"),
    (rule("options: {lr: 0.1}"), "group.r.options.lr", "0.1", "group.r.lr"),
    (rule("options: {momentum: 0.9}"), "group.r.options.momentum", "0.9", "AdamW does not"),
    (rule("optimizer: sgd"), "group.r.optimizer", "'sgd'", "_target_"),
    (rule("schedule: cosine"), "group.r.schedule", "'cosine'", "{kind: cosine}"),
    (rule("lr_mult_from_model: lr_table"), "group.r.lr_mult_from_model", "lr_table", "Check"),
    (rule("lr_mult: 2, exclude: {name: bais}"), "group.r.exclude", "bais", "bias"),
    (rule("lr_mult: 2, exclude: all"), "group.r.exclude", "all", "Narrow"),
    (rule("forbid: true"), "group.r.forbid", "head.weight", "Freeze"),
    (rule(""), "group.r", "does nothing", "lr_mult"),
    (rules("r: {lr_mult: 2}"), "group.r", "lr_mult", "group.r.select"),
    (rules("r: {name: head, lr_mult: 2}"), "group.r.name", "head", "group.r.select"),
    (rules("r: {params: head, lr: 2}"), "group.r.params", "head", "'select'?"),
    (rules("r: 0.1"), "group.r", "0.1", "select"),
    (rules("r: {select: all, freeze: true}"), "group.r.freeze", "Nothing left", "exclude"),
    (
        rules("a: &r {select: all, optimizer: {_target_: torch.optim.SGD}}, b: *r"),
        *("group.a.optimizer", "group.b.optimizer", "exclude"),
    ),
    (config("group: [{select: all, lr: 1}]"), "group", "select", "name"),
    (config("group: {select: all, lr_mult: 2}"), "group", "select", "Give the rule a name"),
    (config("group: vision_lowlr"), "group", "'vision_lowlr'", "compose('group=vision_lowlr')"),
    ({"optimizer": ADAMW, "groups": FREEZE}, "groups", "'group'", "Rename"),
    (config("") | {"group": dict.fromkeys(range(1001), FREEZE["fixed"])}, "group", "1001", "1000"),
)

SELECTOR_MISTAKES = cases(
    (select("{name: '*.bais'}"), "group.r.select", "*.bais", ".bias"),
    (select("{name: conector}"), "group.r.select", "conector", "connector"),
    (select("{name: module.head}"), "group.r.select", "module.head", "head"),
    (select("{name: blocks}"), "group.r.select", "blocks", "contains"),
    (select("{name: 'text.blocks.[10-12]'}"), "group.r.select.name", "[10-12]", "Use blocks"),
    (select("{name: 'head,connector'}"), "group.r.select", "head,connector", "list"),
    (select("{name: []}"), "group.r.select.name", "[]", "empty"),
    (select("{name: on}"), "group.r.select.name", "True", "quotes"),
    (select("{names: head}"), "group.r.select.names", "head", "'name'?"),
    (select("{name: head, lr: 1}"), "group.r.select.lr", "1", "beside"),
    (select("{contains: '*head*'}"), "group.r.select", "*head*", "use name"),
    (select("{regex: '*.bias'}"), "group.r.select.regex", "*.bias", "'name'"),
    (select("{regex: 'blocks.(0'}"), "group.r.select.regex", "blocks.(0", "missing )"),
    (select("{module: Layernorm}"), "group.r.select", "Layernorm", "LayerNorm"),
    (select("{module: nn.LayerNorm}"), "group.r.select.module", "nn.Layer", "torch.nn.LayerNorm"),
    (select("{role: visoin}"), "group.r.select.role", "visoin", "'vision'?"),
    (select("{role: adapter}"), "group.r.select", "adapter", "roles"),
    (select("{blocks: 1-2}"), "group.r.select.blocks", "1-2", "'24:32'"),
    (select("{blocks: 1:3}"), "group.r.select.blocks", "63", "'1:3'"),
    (select("{blocks: 3}"), "group.r.select", "3", "count from 0"),
    (select("{min_ndim: 1.5}"), "group.r.select.min_ndim", "1.5", "whole number"),
    (select("{name: head, role: norm}"), "group.r.select", "head", "use any"),
    (select("{from_model: no_wd}"), "group.r.select", "no_wd", "optional"),
    (select("{not: {name: head}}"), "group.r.select.not", "head", "'exclude'?"),
    (config("") | {"roles": {"r": {"module": torch.nn.Linear}}}, "roles.r.module", "by name"),
    (select("head"), "group.r.select", "'head'", "{name: head}"),
    (select("[head, connector]"), "group.r.select", "connector", "{name: [a, b]}"),
    (select("{}"), "group.r.select", "{}", "'all'"),
    (select("{any: " * 40 + "all" + "}" * 40), "group.r.select", "32 levels", "Flatten"),
    (config("roles: {mine: {role: mine}}"), "roles.mine", "refers to itself", "by name"),
    (config("roles: {vision: my_tower}"), "roles.vision", "my_tower", "{name: my_tower}"),
)

WRAPPER_MISTAKES = cases(
    (config("lookahead: true"), "lookahead", "True", "{k: 6}"),
    (config("lookahead: false"), "lookahead", "False", "null"),
    (config("lookahead: {k: 0}"), "lookahead.k", "0", "null"),
    (config("lookahead: {k: 6, alpha: 5}"), "lookahead.alpha", "5", "at most 1"),
    (config("lookahead: {k: 6, slow_init: first}"), "lookahead.slow_init", "first", "first_sync"),
    (config("grad_clip: 1.0"), "grad_clip", "1.0", "{norm: 1.0}"),
    (config("grad_clip: {max_norm: 1}"), "grad_clip.max_norm", "1", "'norm'?"),
    (config("grad_clip: {norm: 0}"), "grad_clip.norm", "0", "null"),
    (config("grad_clip: {norm: 1, norm_type: l2}"), "grad_clip.norm_type", "l2", "a number"),
)

STEP_LR = "_target_: torch.optim.lr_scheduler.StepLR"
SCHEDULE_MISTAKES = cases(
    (schedule("kind: cosin"), "schedule.kind", "cosin", "'cosine'?"),
    (schedule("warmup: 10"), "schedule", "warmup", "schedule.kind"),
    (schedule("type: cosine"), "schedule.type", "cosine", "'kind'?"),
    (schedule("kind: cosine, warmup_steps: 9"), "schedule.warmup_steps", "9", "'warmup'?"),
    (schedule("kind: cosine, eta_min: 0.1"), "schedule.eta_min", "0.1", "'min_lr'?"),
    (schedule("kind: cosine, warmup: 1.0"), "schedule.warmup", "1.0", "'100%'"),
    (schedule("kind: cosine, warmup: 2.5"), "schedule.warmup", "2.5", "whole steps"),
    (schedule("kind: cosine, warmup: 150%"), "schedule.warmup", "150%", "100"),
    (schedule("kind: cosine, gamma: 0.1"), "schedule.gamma", "0.1", "multistep"),
    (schedule("kind: cosine, min_lr: 0, end_ratio: 0"), "schedule", "min_lr=0", "Set one"),
    (schedule("kind: multistep"), "schedule.kind", "multistep", "schedule.milestones"),
    (schedule("kind: multistep, milestones: '30,60'"), "schedule.milestones", "30,60", "[30, 60]"),
    (schedule("kind: plateau, gamma: 10"), "schedule.gamma", "10", "below 1"),
    (schedule("kind: plateau, mode: maximize"), "schedule.mode", "maximize", "max"),
    (schedule("kind: wsd, warmup: 60, cooldown: 60"), "schedule.cooldown", "60", "Shorten"),
    (schedule(f"{STEP_LR}, stepsize: 3"), "schedule.stepsize", "3", "'step_size'?"),
    (schedule(STEP_LR), "schedule", "StepLR", "step_size"),
    (schedule("_target_: torch.optim.StepLR"), "schedule._target_", "lr_scheduler.StepLR'?"),
    (config("schedule: cosine"), "schedule", "'cosine'", "{kind: cosine}"),
    (config("weight_decay_schedule: {kind: cosine}"), "weight_decay_schedule", "end_ratio"),
)

OVERRIDE_MISTAKES = cases(
    (["optimizer=adamx"], "optimizer", "adamx", "Did you mean 'adam"),
    (["optimizer=AdamW"], "optimizer", "AdamW", "'adamw'?"),
    (["optimizer=lookahead_adm"], "optimizer", "lookahead_adm", "'lookahead_adam'?"),
    (["group=vision_low_lr"], "group", "vision_low_lr", "'vision_lowlr'?"),
    (["group=[vision_lowlr,txt_lowlr]"], "group", "txt_lowlr", "'text_lowlr'?"),
    (["group=vision_lowlr,text_lowlr"], "group", "[vision_lowlr,text_lowlr]"),
    (["schedule=cos"], "schedule", "cos", "'cosine'?"),
    (["group=null"], "group", "null", "none"),
    (["optimiser=sgd"], "optimiser", "sgd", "'optimizer'?"),
    (["scheduler=cosine"], "scheduler", "cosine", "'schedule'?"),
    (["lr=0.1"], "lr", "0.1", "'optimizer.lr'?"),
    (["optimizer.lrr=0.1"], "optimizer.lrr", "0.1", "'lr'?"),
    (["optimizer.eps=1e-6"], "optimizer.eps", "+optimizer.eps=1e-6"),
    (["optimizer.lr=0,001"], "optimizer.lr", "0,001", "0.001"),
    (["optimizer.lr=nan"], "optimizer.lr", "nan", "finite"),
    (["optimizer.lr=${base}"], "optimizer.lr", "${base}", "not found"),
    (["optimizer.lr = 0.1"], "optimizer.lr", "0.1", "spaces"),
    (["--optimizer.lr=0.1"], "--optimizer.lr", "0.1", "dashes"),
    (["optimizer=sgd group=none"], "optimizer=sgd group=none", "a string of its own"),
    ([["optimizer=sgd"]], "optimizer=sgd", "compose('a=1', 'b=2')"),
    (["+optimizer.betas=(0.9,0.95)"], "optimizer.betas", "(0.9,0.95)", "[0.9,0.95]"),
    (["+optimizer.lr=0.1"], "optimizer.lr", "0.1", "without the +"),
    (["+group=text_lowlr"], "group", "text_lowlr", "[a,b]"),
    (["group.vision.lr_mult=0.5"], "group.vision.lr_mult", "0.5", "group=vision_lowlr"),
    (["+group.vison.lr_mult=0.5"], "group.vison", "0.5", "select"),
    (["+group.r.select.regex=(q|v)_proj"], "group.r.select.regex", "(q|v)_proj", "'(q|v)_proj'"),
    (["optimizer=fusedadam", "optimizer.backend=apx"], "backend", "apx", "apex"),
    (["grad_clip=1"], "grad_clip", "1", "{norm: 1}"),
    (["~group.visoin"], "group.visoin", "exist"),
)


@pytest.mark.parametrize(
    ("cfg", "parts"), OPTIMIZER_MISTAKES + RULE_MISTAKES + SELECTOR_MISTAKES + WRAPPER_MISTAKES
)
def test_a_mistake_is_explained_and_changes_nothing(cfg, parts):
    model = SmallModel()
    before, written = snapshot(model), repr(cfg)
    with pytest.raises(ConfigError) as error:
        hydra_optim.build_optimizer(model, cfg)
    assert_explained(error, *parts)
    assert (snapshot(model), repr(cfg)) == (before, written)


@pytest.mark.parametrize(("cfg", "parts"), SCHEDULE_MISTAKES)
def test_a_mistake_in_a_schedule_is_explained_and_changes_nothing(cfg, parts):
    model = SmallModel()
    built = hydra_optim.build_optimizer(model, {"optimizer": ADAMW})
    before = snapshot(model), deepcopy(built.state_dict())
    with pytest.raises(ConfigError) as error:
        hydra_optim.build_scheduler(built, cfg, total_steps=100)
    assert_explained(error, *parts)
    assert (snapshot(model), built.state_dict()) == before


@pytest.mark.parametrize(("overrides", "parts"), OVERRIDE_MISTAKES)
def test_a_mistake_in_an_override_is_explained(overrides, parts):
    model = SmallModel()
    before = snapshot(model)
    with pytest.raises(ConfigError) as error:
        hydra_optim.build_optimizer(model, hydra_optim.compose(*overrides))
    assert_explained(error, *parts)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("text", "switch"),
    [("lookahead: {alpha: 0.8}", "lookahead.k"), ("grad_clip: {norm_type: 1}", "grad_clip.norm ")],
)
def test_tuning_something_that_is_off_is_a_warning(text, switch):
    with pytest.warns(hydra_optim.OptimWarning, match=switch):
        hydra_optim.resolve(SmallModel(), config(text))


def scheduled(model, cfg, total_steps):
    return hydra_optim.build_scheduler(hydra_optim.build_optimizer(model, cfg), cfg, total_steps)


CALL_MISTAKES = cases(
    (lambda m, c: hydra_optim.build_optimizer(m.parameters(), c), "model", "generator", "itself"),
    (lambda m, c: hydra_optim.build_optimizer(c, m), "cfg", "SmallModel", "DictConfig"),
    (lambda m, c: hydra_optim.build_optimizer(m, c["optimizer"]), "optimizer", "whole config"),
    (lambda m, c: hydra_optim.resolve(m, "optim.yaml"), "cfg", "optim.yaml", "OmegaConf.load"),
    (lambda m, c: hydra_optim.resolve(m, c).explain("haed"), "haed", "head"),
    (lambda m, c: hydra_optim.build_scheduler(m, c, 10), "optimizer", "SmallModel"),
    (lambda m, c: scheduled(m, c, 0), "total_steps", "0", "at least 1"),
    (lambda m, c: scheduled(m, c, None), "schedule.kind", "cosine", "total_steps"),
    (lambda m, c: scheduled(m, c, math.nan), "total_steps", "nan", "finite"),
    (lambda m, c: scheduled(m, c, 312.5), "total_steps", "312.5", "whole"),
    (lambda m, c: hydra_optim.Lookahead(torch.optim.SGD(m.parameters()), k=0), "k", "0", "1"),
)


@pytest.mark.parametrize(("call", "parts"), CALL_MISTAKES)
def test_a_mistake_in_a_call_is_explained(call, parts):
    model = SmallModel()
    before = snapshot(model)
    with pytest.raises(ConfigError) as error:
        call(model, {"optimizer": ADAMW, "schedule": {"kind": "cosine"}})
    assert_explained(error, *parts)
    assert snapshot(model) == before


CLEAN_FILE = """\
optimizer:
  _target_: torch.optim.AdamW
  lr: 1e-3
  weight_decay: 0.05
  betas: [0, 0.99]
group:
  top:
    select:
      name: head
      min_ndim: 2
    lr_mult: 10
    freeze: false
"""
SAVED_FILES = {
    "clean": CLEAN_FILE,
    "CRLF": CLEAN_FILE.replace("\n", "\r\n"),
    "byte-order mark": "\ufeff" + CLEAN_FILE,
    "document marks": f"---\n{CLEAN_FILE}...",
    "quoted": re.sub(r"(?<=[ \[])(\d[\d.e-]*|false)", r'"\1"', CLEAN_FILE),
    "numbers spelled otherwise": CLEAN_FILE.replace("1e-3", "1E-03").replace(": 2", ": 2.0"),
    "a rule's name in Chinese": CLEAN_FILE.replace("top", "分类头") + "# größer\n",
    "keys left empty": CLEAN_FILE + "    exclude:\nroles:\ngrad_clip:\n  norm:\nschedule:\n",
}


@pytest.mark.parametrize("load", [OmegaConf.load, lambda path: yaml.safe_load(path.read_bytes())])
@pytest.mark.parametrize("text", SAVED_FILES.values(), ids=SAVED_FILES)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, text, load):
    path = tmp_path / "my config.yaml"
    path.write_bytes(text.encode())
    groups = hydra_optim.build_optimizer(SmallModel(), load(path)).param_groups
    lrs = {name: group["lr"] for group in groups for name in group["param_names"]}
    assert lrs.pop("head.weight") == 0.01
    assert set(lrs.values()) == {0.001}
    assert {(group["weight_decay"], group["betas"]) for group in groups} == {(0.05, (0.0, 0.99))}


def compose_own(folder, kind, text):
    (folder / kind).mkdir()
    (folder / kind / "mine.yaml").write_bytes(text.encode())
    return hydra_optim.compose(f"hydra.searchpath=['file://{folder}']", f"{kind}=mine")


def test_a_preset_saved_on_windows_gives_the_clean_result(tmp_path):
    cfg = compose_own(tmp_path, "group", "\ufeffköpfe:\r\n  select: All\r\n  lr: '0.5'\r\n")
    planned = hydra_optim.resolve(SmallModel(), cfg)["head.weight"]
    assert (planned.lr, planned.rules[-1]) == (0.5, "köpfe")


RECIPE = "# @package _global_\ngrad_clip: {norm: 1}\n"
FILE_MISTAKES = cases(
    (("group", "r:\n\tselect: all\n"), "mine.yaml", "line 2", "tabs"),
    (("group", "r:\n  select:\n    name: *.bias\n"), "mine.yaml", "line 3", "quote"),
    (("group", "r: {select: all, lr: 1}\nr: {select: all}\n"), "line 2", "duplicate key r"),
    (("recipe", "\ufeff" + RECIPE), "recipe", "byte-order mark"),
    (("recipe", f"---\n{RECIPE}defaults: [override /optimizer: sgd]"), "recipe/mine", "first line"),
)


@pytest.mark.parametrize(("file", "parts"), FILE_MISTAKES)
def test_a_preset_that_hydra_cannot_read_as_meant_is_explained(tmp_path, file, parts):
    with pytest.raises(ConfigError) as error:
        compose_own(tmp_path, *file)
    assert_explained(error, *parts)


def test_a_module_with_a_non_ascii_name_is_selected_from_an_override():
    model = torch.nn.ModuleDict({"größe": torch.nn.Linear(1, 1), "b": torch.nn.Linear(1, 1)})
    cfg = hydra_optim.compose("+group.r.select.name=größe", "+group.r.lr=0.5")
    assert hydra_optim.resolve(model, cfg)["größe.weight"].lr == 0.5
