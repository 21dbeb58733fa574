"""The table of private names is true of the dependencies, and complete for our source."""

import ast
import contextlib
import importlib
import re
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import hydra_optim
from hydra_optim import private_api
from hydra_optim.planning.optimizer_wrappers import ATTACHMENT
from hydra_optim.private_api import ATTRIBUTE, FEATURES, NAME, THEY_READ, THEY_SET, Feature, check
from tests import private_names
from tests.helpers import ROOT
from tests.source_files import PACKAGE, files_in, parsed

SOURCE = [*files_in(PACKAGE), *files_in(ROOT / "hydra_plugins"), ROOT / "train.py"]
SOURCE.remove(PACKAGE / "private_api.py")
SOURCE.remove(PACKAGE / "old_pickles.py")  # its private names are those that we once had
ROWS = [row for feature in FEATURES.values() for row in feature.names]

pytestmark = pytest.mark.filterwarnings("error:.*hydra_optim needs", "ignore:FSDP is switching")


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(private_api, "_found", {})
    private_api._code_of.cache_clear()


def last_part(row):
    return re.split("[.:]", row)[-1]


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(nn.Linear(2, 2), device_id=cpu, use_orig_params=True)


def checkpointed():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(nn.Linear(2, 2))


def lightning():
    return importlib.import_module("lightning.pytorch")


def ddp():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return nn.parallel.DistributedDataParallel(nn.Linear(2, 2))


# For each feature that has an ATTRIBUTE: an object like the one that `check` is given.
INSTANCES = {
    "module_tree": nn.Module,
    "optimizer_hooks": lambda: torch.optim.SGD([torch.ones(1)]),
    "ddp_parameters": ddp,
    "unwrap_compiled": lambda: torch.compile(nn.Linear(2, 2), backend="eager"),
    "unwrap_checkpointed": checkpointed,
    "unwrap_fsdp1": fsdp1,
    "fsdp1_shapes": lambda: fsdp1()._flat_param,
    "lightning_trainer": lambda: lightning().LightningModule(),
    "lightning_logging": lambda: lightning().Trainer(accelerator="cpu").fit_loop.epoch_loop,
    "lightning_loaders": lambda: lightning().Trainer(accelerator="cpu", logger=False).fit_loop,
}


@pytest.fixture
def no_process_group_left():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize("key", FEATURES)
def test_the_installed_dependency_has_the_names(key, no_process_group_left):
    feature = FEATURES[key]
    (package,) = {re.split("[.:]", row)[0] for row in feature.names}
    version = pytest.importorskip(package).__version__
    if tuple(map(int, re.findall(r"\d+", version))) < feature.since:
        pytest.skip(f"{package} {version} is from before these names")
    if feature.if_imported:
        importlib.import_module(feature.if_imported)
    instance = INSTANCES[key]() if ATTRIBUTE in feature.names.values() else None
    assert check(key, instance)
    for row, use in feature.names.items():
        assert not private_api._is_there(f"{row}_gone", use, instance), row
        if use is ATTRIBUTE:
            assert isinstance(instance, private_api.optional(row.rpartition(".")[0])), row


def test_every_private_name_in_the_source_has_a_row():
    ours = {name for path in SOURCE for name in private_names.defined_in(parsed(path))}
    ours.add(ATTACHMENT)  # we set it through `vars`
    found = {str(path): private_names.unlisted(path, ours, ROWS) for path in SOURCE}
    assert {path: names for path, names in found.items() if names} == {}


def test_no_row_is_stale():
    mentioned = {word for path in SOURCE for word in private_names.mentioned_in(path)}
    assert [row for row in ROWS if last_part(row) not in mentioned] == []


def test_every_feature_is_checked():
    calls = (private_names.arguments_of(parsed(path), {"check"}) for path in SOURCE)
    users = [path for path, arguments in zip(SOURCE, calls, strict=True) if any(arguments)]
    texts = {
        node.value
        for path in users
        for node in ast.walk(parsed(path))
        if private_names.is_text(node)
    }
    unchecked = [
        key
        for key, feature in FEATURES.items()
        if key not in texts and not feature.for_speed  # those may use `optional`
    ]
    assert unchecked == []


def test_no_private_name_is_imported_before_it_can_be_checked():
    for path in SOURCE:
        imports = [n for n in parsed(path).body if isinstance(n, ast.Import | ast.ImportFrom)]
        early = set(re.findall(r"\w+", " ".join(map(ast.unparse, imports))))
        for name in private_names.private_paths(path):
            assert early.isdisjoint(filter(private_names.is_private, name.split("."))), path


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("def f(x): return x._theirs", "_theirs"),
        ("def f(x): x._theirs = 1", "_theirs"),
        ("def f(x): return getattr(x, '_theirs_', None)", "_theirs_"),
        ("def f(x): return hasattr(x, '_theirs')", "_theirs"),
        ("def f(x): return [vars(x).get(key) for key in ('_theirs', '_ours')]", "_theirs"),
        ("def f(): from torch._theirs import name", "torch._theirs.name"),
        ("def f(): from torch import _theirs", "torch._theirs"),
        ("def f(): optional('torch._theirs:name')", "torch._theirs.name"),
        ("class A(nn.Module):\n    def _apply(self): ...", "_apply"),
        ("class A(nn.Module):\n    def f(self): self._buffers = self._ours = {}", "_buffers"),
    ],
)
def test_the_scan_finds_each_kind_of_use(code, name, tmp_path, importable):
    path = importable("user", f"from torch import nn\n{code}")
    ours = {"_ours", *private_names.defined_in(parsed(path))}
    ours.add(ATTACHMENT)  # we set it through `vars`
    assert private_names.unlisted(path, ours, [], tmp_path) == [name]
    assert private_names.unlisted(path, ours, [f"package:{name}"], tmp_path) == []


@pytest.fixture
def importable(tmp_path, monkeypatch):
    names = []

    def write(name, code):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
        return tmp_path / f"{name}.py"

    yield write
    for name in names:
        sys.modules.pop(name, None)


DEPENDENCY = """
__version__ = "7.1.0rc1"
def _helper(): ...
class Base:
    def __init__(self):
        self._field = self._flag = None
    def _hook(self): ...
    def run(self, other):
        self._hook()
        other._mark = self._flag
        return other._mark
"""
# A row, and a change to the dependency that takes away what we rely on.
LOSSES = {
    "function": ("dependency:_helper", NAME, "_helper", "helper"),
    "attribute": ("dependency:Base._field", ATTRIBUTE, "_field", "field"),
    "override never called": ("dependency:Base._hook", THEY_READ, "self._hook()", "pass"),
    "flag never read": ("dependency:Base._flag", THEY_READ, "_mark = self._flag", "_mark = 1"),
    "mark never set": ("dependency:Base._mark", THEY_SET, "other._mark =", "other.mark ="),
    "class": ("dependency:Base._mark", THEY_SET, "class Base", "class Other"),
}


@pytest.fixture
def ask(importable, monkeypatch):
    def install(loss, is_lost=True, **options):
        row, use, old, new = LOSSES[loss]
        importable("dependency", DEPENDENCY.replace(old, new) if is_lost else DEPENDENCY)
        monkeypatch.setitem(FEATURES, "key", Feature("do its work", {row: use}, **options))
        instance = importlib.import_module("dependency").Base() if use is ATTRIBUTE else None
        return lambda: check("key", instance)

    return install


@pytest.mark.parametrize("loss", LOSSES)
def test_a_name_that_is_there_is_quiet(loss, ask):
    assert ask(loss, is_lost=False)()


@pytest.mark.parametrize("loss", LOSSES)
def test_we_go_on_without_what_is_for_speed(loss, ask):
    assert not ask(loss, for_speed=True)()


@pytest.mark.parametrize("loss", LOSSES)
def test_the_user_is_told_of_what_correctness_needs(loss, ask):
    row, use, *_ = LOSSES[loss]
    is_there, message = ask(loss), rf"dependency 7\.1\.0rc1 .*{last_part(row)}.* to do its work"
    if use in (NAME, ATTRIBUTE):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=message):
                is_there()
    else:
        with pytest.warns(RuntimeWarning, match=message):
            assert not is_there()
        assert not is_there()  # a second warning would be an error here


def test_a_version_from_before_the_name_is_quiet(ask):
    assert not ask("function", since=(7, 2))()
    with pytest.raises(RuntimeError):
        ask("function", since=(7, 1))()


def test_a_dependency_that_nobody_imported_is_left_alone(ask):
    is_there = ask("mark never set", if_imported="dependency")
    assert is_there() and "dependency" not in sys.modules
    importlib.import_module("dependency")
    with pytest.warns(RuntimeWarning):
        is_there()


def test_a_loss_in_hydra_stops_compose_and_not_the_import():
    code = (
        "import hydra._internal.utils as utils; del utils.create_config_search_path;"
        "import hydra_optim; print('imported'); hydra_optim.compose()"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "imported\n"
    assert re.search(r"RuntimeError: hydra 1\..*create_config_search_path.*compose", done.stderr)


def test_a_loss_in_a_wrapper_stops_only_those_who_use_it():
    model, cfg = checkpointed(), hydra_optim.compose("group=none")
    model.renamed = model._modules.pop("_checkpoint_wrapped_module")
    hydra_optim.resolve(nn.Linear(2, 2), cfg)
    with pytest.raises(RuntimeError, match=r"torch 2\..*activation checkpointing"):
        hydra_optim.resolve(model, cfg)


@pytest.mark.parametrize("average", [False, True])
def test_a_trainer_that_skips_our_override_warns_those_who_need_it(average, tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from hydra_optim.integrations.transformers import Trainer

    module = importlib.import_module("transformers.trainer")
    source = module.__loader__.get_source(module.__name__)
    code = compile(source.replace("self._load_best_model()", "pass"), module.__file__, "exec")
    monkeypatch.setattr(module.__spec__.loader, "get_code", lambda name: code)
    cfg = hydra_optim.compose("group=none", *["weight_average.decay=0.9"] * average)
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    trainer = Trainer(nn.Linear(2, 2), args, optim_cfg=cfg)
    warned = pytest.warns(RuntimeWarning, match=r"transformers \d.*_load_best_model.*weights")
    with warned if average else contextlib.nullcontext():
        trainer.create_optimizer_and_scheduler(10)


@pytest.mark.slow
def test_training_goes_on_without_the_compilers_guards():
    code = """
import torch, torch._dynamo
del torch._C._dynamo.guards.TensorGuards
import hydra_optim
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.ones_(model.weight)
cfg = {"optimizer": {"_target_": "torch.optim.SGD", "lr": 0.25}, "lookahead": {"k": 2}}
optimizer = hydra_optim.build_optimizer(model, cfg)
model.weight.grad = torch.ones(1, 1)
optimizer.step()
optimizer.step()
print(model.weight.item())
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "0.75\n", done.stderr
