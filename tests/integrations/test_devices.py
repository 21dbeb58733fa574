"""What only a GPU would punish: two devices, second copies, and needless passes."""

import weakref
from unittest import mock

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch._subclasses import FakeTensorMode

from hydra_optim.integrations.transformers import OptimMixin, Trainer
from hydra_optim.integrations.weights import FORMAT, load_training_weights
from tests.devices import CopiesOffTheHost, MetaAsAGpu, OnAnotherDevice
from tests.integrations.toy import SAVED_STEP, Net, Recipe, assert_close, examples
from tests.integrations.toy_trainers import Module, Resumable, arguments, lightning_trainer, loader

ALL = Recipe(lookahead=True, average=True)
CHECKPOINT = f"run/checkpoint-{SAVED_STEP}"


def lightning(cfg, net, resume, on_batch=lambda: None):
    saver = ModelCheckpoint(".", "saved", every_n_train_steps=SAVED_STEP)
    watcher = LambdaCallback(on_train_batch_start=lambda *_: on_batch())
    trainer = lightning_trainer(max_epochs=2, callbacks=[saver, watcher], limit_val_batches=0)
    trainer.fit(Module(cfg, net), Resumable(), ckpt_path="saved.ckpt" if resume else None)
    return net.state_dict()


def hugging_face(cfg, net, resume, on_batch=lambda: None):
    net.register_forward_pre_hook(lambda *_: on_batch())
    args = arguments(save_strategy="steps", save_steps=SAVED_STEP)
    Trainer(net, args, train_dataset=examples(), optim_cfg=cfg).train(resume and CHECKPOINT)
    return net.state_dict()


each_adapter = pytest.mark.parametrize("train", [lightning, hugging_face])


@each_adapter
@pytest.mark.parametrize("recipe", [Recipe(lookahead=True), Recipe(average=True)], ids=str)
def test_a_model_on_two_devices_resumes(train, recipe):
    unbroken, net = train(recipe.cfg(), Net(), False), Net()
    net.register_buffer("far", torch.ones(2).as_subclass(OnAnotherDevice))
    net.register_load_state_dict_pre_hook(
        lambda _, state, prefix, *rest: state.setdefault(f"{prefix}far", torch.ones(2)) is None
    )
    net.register_state_dict_post_hook(lambda _, state, prefix, __: _forget(state, f"{prefix}far"))
    assert_close(train(recipe.cfg(), net, True), unbroken, tolerance=0)


def _forget(state, key):
    del state[key]


@pytest.mark.parametrize("devices", [("cuda:0", "cuda:0"), ("cuda:0", "cuda:1"), ("cpu", "cuda:0")])
def test_training_weights_go_from_the_host_straight_into_the_model(devices):
    with FakeTensorMode():
        model = nn.Module()
        for name, device in zip("ab", devices, strict=True):
            model.register_buffer(name, torch.empty(8, 8, device=device))
        saved = {"format": FORMAT, "weights": {name: torch.empty(8, 8) for name in "ab"}}
        # A build of torch with no driver cannot make a device current, as `copy_` would.
        with CopiesOffTheHost() as copies, mock.patch.object(torch.Tensor, "copy_") as copy:
            load_training_weights(model, saved)
    assert copies.bytes == 0
    assert [call.args[0].device.type for call in copy.call_args_list] == ["cpu", "cpu"]


@each_adapter
def test_no_tensor_of_the_checkpoint_outlives_the_load(train, monkeypatch):
    train(ALL.cfg(), Net(), False)
    loaded, alive, load = [], [], torch.load

    def noted(*args, **options):
        contents = load(*args, **options)
        leaves = torch.utils._pytree.tree_leaves(contents)
        loaded.extend(weakref.ref(x) for x in leaves if torch.is_tensor(x) and x.ndim == 2)
        return contents

    monkeypatch.setattr(torch, "load", noted)
    train(ALL.cfg(), Net(), True, lambda: alive.extend(ref for ref in loaded if ref() is not None))
    assert loaded and not alive


def as_one_of_two_gpus(trainer):
    stand_in = mock.Mock(wraps=trainer.args, world_size=2, device=torch.device("cuda:1"))
    return mock.patch.object(trainer, "args", stand_in)


def ready_to_load(cls):
    trainer = cls(Net(), arguments(), train_dataset=examples(), optim_cfg=ALL.cfg())
    trainer.create_optimizer_and_scheduler(8)
    return trainer


def test_several_ranks_of_the_trainer_read_the_state_on_the_host():
    hugging_face(ALL.cfg(), Net(), False)
    trainer = ready_to_load(Trainer)
    with as_one_of_two_gpus(trainer):  # here, reading onto that device is an error
        trainer._load_optimizer_and_scheduler(CHECKPOINT)
    saved = torch.load(f"{CHECKPOINT}/optimizer.pt")["state"]
    torch.testing.assert_close(trainer.optimizer.state_dict()["state"], saved, rtol=0, atol=0)
    assert trainer.lr_scheduler.last_epoch == SAVED_STEP


def test_a_trainer_with_its_own_way_to_load_keeps_it():
    class Own(transformers.Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            self.loaded = checkpoint

    hugging_face(ALL.cfg(), Net(), False)
    trainer = ready_to_load(type("Both", (OptimMixin, Own), {}))
    with as_one_of_two_gpus(trainer):
        trainer._load_optimizer_and_scheduler(CHECKPOINT)
    assert trainer.loaded == CHECKPOINT


def test_a_save_during_validation_copies_the_state_to_the_host():
    module = Module(ALL.cfg())

    def save(*_):
        moment = torch.empty(8, 8, device="meta")
        checkpoint = {"state_dict": {}, "optimizer_states": [{"state": {0: {"exp_avg": moment}}}]}
        with MetaAsAGpu():
            module.on_save_checkpoint(checkpoint)
        saved.append(checkpoint["optimizer_states"][0]["state"][0]["exp_avg"])

    saved = []
    module.on_validation_epoch_end = save
    lightning_trainer(max_epochs=1).fit(module, loader(), loader())
    assert [moment.device.type for moment in saved] == ["cpu"]


@pytest.mark.parametrize(
    "cfg",
    [
        Recipe(muon=True).cfg("weight_rounding=master"),
        {
            "optimizer": {"_target_": "schedulefree.AdamWScheduleFree", "lr": 0.02},
            "weight_rounding": "master",
        },
    ],
    ids=["muon", "schedule-free"],
)
def test_no_weight_is_written_between_the_micro_batches_of_a_step(cfg):
    net, versions = Net().bfloat16(), []
    net.register_forward_pre_hook(
        lambda *_: versions.append([weight._version for weight in net.parameters()])
    )
    args = arguments(max_steps=2, gradient_accumulation_steps=4, per_device_train_batch_size=2)
    Trainer(net, args, train_dataset=examples(), optim_cfg=cfg).train()
    assert versions == [versions[0]] * 4 + [versions[4]] * 4
    assert versions[0] != versions[4]
