"""Each trainer under each strategy, on one rank of two. torchrun runs this file.

A cell trains the toy and saves after step 5, in mid-epoch and between two of Lookahead's syncs. It
then runs again from that checkpoint, which is always of the trainer's or the engine's own kind.
"""

import contextlib
import datetime
import fnmatch
import functools
import os
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, ShardingStrategy, fully_shard
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.nn.parallel import DistributedDataParallel

import hydra_optim
from tests.integrations import toy
from tests.integrations.toy import BATCH, SAVED_STEP, STEPS, Net, Recipe
from tests.optimizers.muon_cases import iterating_in_fp32

TIMEOUT = datetime.timedelta(seconds=60)
CPU = torch.device("cpu")
ZERO = ["zero1", "zero2", "zero3"]
OFFLOADED = ["fsdp2_offload", "zero2_offload", "zero3_offload"]

RECIPES = {
    "rules": Recipe(),
    "all": Recipe(clip=True, lookahead=True, average=True),
    "sgd": Recipe(sgd=True, lookahead=True),
    "muon": Recipe(muon=True, lookahead=True),
}
LOGGED_RATIOS = {}  # the head's last update ratio, by the name of an adapter's cell


def is_zero(strategy):
    return strategy.startswith("zero")


def version_of(strategy):
    return int(strategy.partition("_")[0][-1])


def build(model, cfg):
    optimizer = hydra_optim.build_optimizer(model, cfg)
    return optimizer, hydra_optim.build_scheduler(optimizer, cfg, STEPS)


def own_batch(step):
    return toy.batch_of(step, dist.get_rank(), 2)


def steps_after(resume):
    return range(SAVED_STEP if resume else 0, STEPS)


@torch.no_grad()
def score(model, optimizer):
    with hydra_optim.eval_weights(optimizer):
        return model(**torch.utils.data.default_collate(toy.examples()))["loss"].item()


def engine_of(model):
    if hasattr(model, "zero_optimization"):
        return f"zero{int(model.zero_optimization_stage())}"
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        return "fsdp2"
    return {FSDP: "fsdp1", DistributedDataParallel: "ddp"}[type(model)]


def whole(model, strategy):
    assert strategy.startswith(engine_of(model)), "the trainer chose another engine"
    assert offloads(model) == (strategy in OFFLOADED)
    if hasattr(model, "zero_optimization"):
        import deepspeed

        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            weights = {name: value.clone() for name, value in model.module.state_dict().items()}
    else:
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return {name.removeprefix("net."): value for name, value in weights.items()}


def offloads(model):
    if hasattr(model, "zero_optimization"):
        return model.zero_use_cpu_optimizer()
    states = (fully_shard.state(each) for each in model.modules() if isinstance(each, FSDPModule))
    groups = (state._fsdp_param_group for state in states)
    return any(group and isinstance(group.offload_policy, CPUOffloadPolicy) for group in groups)


def shard(net, offload=False):
    options = {"mesh": init_device_mesh("cpu", (2,))}
    options |= {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offload else {}
    fully_shard(net.hidden, **options)
    return fully_shard(net, **options)


def flatten(net, **options):
    net.hidden = FSDP(net.hidden, use_orig_params=True, device_id=CPU, **options)
    return FSDP(net, use_orig_params=True, device_id=CPU, **options)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "fsdp2": shard,
    "fsdp2_offload": functools.partial(shard, offload=True),
    "fsdp1": flatten,
    "fsdp1_no_shard": functools.partial(flatten, sharding_strategy=ShardingStrategy.NO_SHARD),
    "fsdp1_ignored": lambda net: FSDP(
        net, use_orig_params=True, device_id=CPU, ignored_modules=[net.head]
    ),
}


def own_loop(strategy, cfg, folder, resume, dtype=torch.float32):
    if is_zero(strategy):
        return own_loop_on_deepspeed(strategy, cfg, folder, resume, dtype=dtype)
    # Nobody averages the gradients of an ignored module.
    batch_of = toy.batch_of if strategy == "fsdp1_ignored" else own_batch
    model = Net().to(dtype)
    hydra_optim.freeze(model, cfg)
    model = WRAPPERS[strategy](model)
    optimizer, scheduler = build(model, cfg)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if resume:
        # By default it cannot load an FSDP1 tensor of which this rank holds nothing.
        planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
        dcp.load(saved := state(), checkpoint_id=folder, planner=planner)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        scheduler.load_state_dict(torch.load(folder / f"scheduler{dist.get_rank()}"))
    for step in steps_after(resume):
        model(**batch_of(step))["loss"].backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        last = score(model, optimizer)
        if step + 1 == SAVED_STEP:
            dcp.save(state(), checkpoint_id=folder)
            torch.save(scheduler.state_dict(), folder / f"scheduler{dist.get_rank()}")
    return whole(model, strategy), last


def deepspeed_config(strategy, clip=0.0, dtype=torch.float32, by_hand=True):
    import deepspeed

    offload = {"offload_optimizer": {"device": "cpu"}} if strategy in OFFLOADED else {}
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for minutes
    return {
        "bf16": {"enabled": dtype == torch.bfloat16},
        "train_micro_batch_size_per_gpu": BATCH // 2,
        "gradient_clipping": clip,
        "zero_allow_untested_optimizer": True,
        **({"zero_force_ds_cpu_optimizer": False} if offload and by_hand else {}),
        "zero_optimization": {
            **offload,
            "stage": version_of(strategy),
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
            "sub_group_size": 20,  # so that stage 3 cuts a group into several pieces
            "stage3_param_persistence_threshold": 10,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
    }


def as_advised(run):
    """Under ZeRO a config that clips is refused. This then does what the error says."""

    @functools.wraps(run)
    def advised(strategy, cfg, *arguments, **options):
        if not is_zero(strategy) or not cfg.grad_clip.norm:
            return run(strategy, cfg, *arguments, **options)
        unclipped = cfg.copy()
        unclipped.grad_clip.norm = None
        return run(strategy, unclipped, *arguments, clip=cfg.grad_clip.norm, **options)

    return advised


def initialize(strategy, cfg, clip=0.0, dtype=torch.float32):
    import deepspeed

    optimizer, scheduler = build(model := Net().to(dtype), cfg)
    config = deepspeed_config(strategy, clip, dtype)
    config["zero_allow_untested_optimizer"] = type(optimizer) is not torch.optim.AdamW
    return deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config
    )[0]


@as_advised
def own_loop_on_deepspeed(strategy, cfg, folder, resume, **options):
    engine = initialize(strategy, cfg, **options)
    if resume:
        engine.load_checkpoint(folder)
    for step in steps_after(resume):
        engine.backward(engine(**own_batch(step))["loss"])
        engine.step()
        last = score(engine, engine.optimizer)
        if step + 1 == SAVED_STEP:
            engine.save_checkpoint(folder)
    return whole(engine, strategy), last


def lightning(strategy, cfg, folder, resume, adapter=True, dtype=torch.float32):
    from lightning.pytorch import strategies
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

    from tests.integrations.toy_trainers import Module, Resumable, lightning_trainer, loader

    class Sharded(Module):
        def configure_model(self):
            if not isinstance(self.net, FSDPModule):
                shard(self.net, strategy in OFFLOADED)

    class ByHand(Sharded):
        def use_optim(self, *_):
            pass

        def configure_optimizers(self):
            optimizer, scheduler = build(self.net, cfg)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    class OnTheCpu(strategies.FSDPStrategy):
        """Lightning asks for a GPU only of the class itself, and gives FSDP a GPU's index."""

        def _setup_model(self, model):
            return FSDP(model, device_id=CPU, **self.kwargs)

        def optimizer_state(self, optimizer):
            with mock.patch.object(torch.Tensor, "cpu", torch.Tensor.clone):  # see mend_offload
                return super().optimizer_state(optimizer)

    class ZeroOnTheCpu(strategies.DeepSpeedStrategy):
        def setup_environment(self):  # whose one addition is to ask for a GPU
            with mock.patch.object(strategies.deepspeed, "_validate_device_index_selection"):
                strategies.DDPStrategy.setup_environment(self)

        def _setup_model_and_optimizer(self, *arguments):  # it passes a GPU's index
            import deepspeed

            real = deepspeed.initialize
            with mock.patch.object(deepspeed, "initialize", lambda args, **rest: real(**rest)):
                return super()._setup_model_and_optimizer(*arguments)

    module = (Module if "fsdp2" not in strategy else Sharded if adapter else ByHand)(cfg)
    chosen = strategies.DDPStrategy(timeout=TIMEOUT)
    if strategy == "fsdp1":
        chosen = OnTheCpu(timeout=TIMEOUT)
    elif is_zero(strategy):
        chosen = ZeroOnTheCpu(config=deepspeed_config(strategy, by_hand=False), timeout=TIMEOUT)
    elif strategy != "ddp":
        one_file = strategy == "fsdp2_one_file"
        chosen = strategies.ModelParallelStrategy(2, 1, not one_file, timeout=TIMEOUT)
    saver = ModelCheckpoint(folder, "saved", every_n_train_steps=SAVED_STEP)
    options = {"precision": "bf16-true" if dtype == torch.bfloat16 else "32-true", "devices": 2}
    options["log_every_n_steps"] = 4
    wrapped = []  # fit takes DDP off again
    keeper = LambdaCallback(on_train_end=lambda trainer, _: wrapped.append(trainer.model))
    trainer = lightning_trainer(strategy=chosen, max_epochs=2, callbacks=[saver, keeper], **options)
    path = folder / "saved.ckpt" if resume else None
    trainer.fit(module, Resumable(own_batch), loader(), ckpt_path=path)
    LOGGED_RATIOS[folder.name] = float(trainer.logged_metrics.get("update_ratio/top", 0))
    return whole(wrapped[0], strategy), module.scores[-1]


@contextlib.contextmanager
def accelerate_on(strategy):
    """accelerate offers FSDP and DeepSpeed only where it finds accelerators, so it is told of some.

    That one answer is all that is replaced. The device stays the CPU, and the back end gloo.
    """
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, GradientState, PartialState

    found = mock.patch.object(
        PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_GPU)
    )
    found = contextlib.nullcontext() if strategy == "ddp" else found
    with found, mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu"):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def mend_offload(accelerator):
    """FSDP1 copies gathered state by moving it to the CPU, which from the CPU copies nothing."""
    if (plugin := getattr(accelerator.state, "fsdp_plugin", None)) and plugin.fsdp_version == 1:
        plugin.optim_state_dict_config.offload_to_cpu = False
    elif plugin and isinstance(plugin.cpu_offload, CPUOffloadPolicy):
        plugin.cpu_offload.pin_memory = False  # which needs a GPU


def hugging_face(strategy, cfg, folder, resume, dtype=torch.float32, **options):
    from hydra_optim.integrations.transformers import Trainer
    from tests.integrations.toy_trainers import arguments

    options |= {"use_cpu": strategy == "ddp", "per_device_train_batch_size": BATCH // 2}
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": SAVED_STEP, **options}
    if is_zero(strategy):
        options["deepspeed"] = deepspeed_config(strategy, "auto", dtype, by_hand=False)
        options["bf16"] = dtype == torch.bfloat16
    elif strategy != "ddp":
        options["fsdp"] = True
        options["fsdp_config"] = {"version": version_of(strategy), "auto_wrap_policy": "NO_WRAP"}
        options["fsdp_config"]["sync_module_states"] = False
        options["fsdp_config"]["cpu_offload"] = strategy in OFFLOADED
    has_bf16 = mock.patch("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    with accelerate_on(strategy), has_bf16:
        args = arguments(folder, save_strategy="steps", logging_steps=4, **options)
        data = {"train_dataset": toy.examples(), "eval_dataset": toy.examples()}
        trainer = Trainer(Net().to(dtype), args, **data, optim_cfg=cfg)
        mend_offload(trainer.accelerator)
        trainer.train(f"{folder}/checkpoint-{SAVED_STEP}" if resume else None)
        ratios = [row.get("update_ratio/top", 0) for row in trainer.state.log_history]
        LOGGED_RATIOS[folder.name] = next(filter(None, reversed(ratios)), 0.0)
        last = trainer.evaluate()["eval_loss"]
        return whole(trainer.model_wrapped, strategy), last


@as_advised
def accelerate(strategy, cfg, folder, resume, clip=0.0, wrap_late=False):
    from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin

    with accelerate_on(strategy):
        options = {"cpu": strategy == "ddp", "step_scheduler_with_optimizer": False}
        if is_zero(strategy):
            config = deepspeed_config(strategy, clip)
            options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=config)
        elif strategy != "ddp":
            first = {"use_orig_params": True} if strategy == "fsdp1" else {}
            first |= {"cpu_offload": True} if strategy in OFFLOADED else {}
            options["fsdp_plugin"] = FullyShardedDataParallelPlugin(version_of(strategy), **first)
        accelerator = Accelerator(**options)
        mend_offload(accelerator)
        if strategy == "fsdp1" and not wrap_late:
            model = accelerator.prepare(Net())
            optimizer, scheduler = accelerator.prepare(*build(model, cfg))
        else:
            model, optimizer, scheduler = accelerator.prepare(net := Net(), *build(net, cfg))
        if resume:
            accelerator.load_state(folder)
        for step in steps_after(resume):
            accelerator.backward(model(**own_batch(step))["loss"])
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            last = score(model, optimizer)
            if step + 1 == SAVED_STEP:
                accelerator.save_state(folder)
        return whole(model, strategy), last


TABLE = {
    own_loop: ["ddp", "fsdp2", "fsdp1", *ZERO],
    lightning: ["ddp", "fsdp2", "fsdp1", *ZERO],
    hugging_face: ["ddp", "fsdp2", "fsdp1", *ZERO],
    accelerate: ["ddp", "fsdp2", "fsdp1", *ZERO],
}
CELLS = [(trainer, s, recipe) for trainer, row in TABLE.items() for s in row for recipe in RECIPES]
CELLS += [(own_loop, "fsdp1_no_shard", "all"), (own_loop, "fsdp1_ignored", "all")]
CELLS += [(lightning, "fsdp2_one_file", "all")]
CELLS += [(t, strategy, r) for t in TABLE for strategy in OFFLOADED for r in ("all", "sgd")]
CELLS += [(trainer, "fsdp2_offload", "muon") for trainer in TABLE]
BF16_CELLS = [
    (trainer, strategy, rounding)
    for trainer in (own_loop, lightning, hugging_face)
    for strategy in ("ddp", "fsdp2")
    for rounding in ("stochastic", "master")
]
OTHER_BF16_CELLS = [(own_loop, "fsdp1", "master"), *((own_loop, stage, "auto") for stage in ZERO)]
OTHER_BF16_CELLS += [(lightning, "zero2", "auto"), (hugging_face, "zero3", "auto")]


def name_of(cell):
    trainer, strategy, recipe = cell
    return f"{trainer.__name__}-{strategy}-{recipe}"


def twice(run, folder):
    unbroken = run(folder, False)
    dist.barrier()
    return unbroken, run(folder, True)


@iterating_in_fp32()
def experts_on_fsdp2(count, folder):
    model = fully_shard(toy.Experts(count), mesh=init_device_mesh("cpu", (2,)))
    optimizer = hydra_optim.build_optimizer(model, toy.EXPERTS_ON_MUON)
    for _ in range(3):
        model().backward()
        optimizer.step()
        optimizer.zero_grad()
    return whole(model, "fsdp2")["experts"]


def best_model(strategy, folder):
    best = {"load_best_model_at_end": True, "greater_is_better": True, "save_steps": 2}
    return hugging_face(strategy, RECIPES["all"].cfg(), folder, False, **best)[1]


def outside_the_model(folder):
    """Each rank has its own batches, and would start with a scale of its own."""
    from hydra_optim.integrations.transformers import OptimMixin
    from tests.integrations.toy_trainers import Scaled, ScaledArguments, arguments

    with accelerate_on("ddp"):
        args = arguments(folder, ScaledArguments, per_device_train_batch_size=BATCH // 2)
        cls = type("Ours", (OptimMixin, Scaled), {})
        trainer = cls(Net(), args, train_dataset=toy.examples(), optim_cfg=toy.CLIPPED_SGD)
        trainer.scale.data += dist.get_rank()
        trainer.train()
        return trainer.model.state_dict() | {"scale": trainer.scale.detach()}


def plateau_on_unequal_metrics(folder):
    from tests.integrations.toy_trainers import Module, lightning_trainer, loader

    class Unsynchronised(Module):
        def validation_step(self, batch):
            self.log("val_loss", self.global_step * (3.0 if self.global_rank else -1.0))

    trainer = lightning_trainer(devices=2, strategy="ddp", max_epochs=4)
    trainer.fit(Unsynchronised(toy.compose(*toy.PLATEAU)), loader(), loader())
    return trainer.optimizers[0].param_groups[0]["lr"]


def jobs():
    everything = RECIPES["all"].cfg()
    for cell in CELLS:
        run = functools.partial(cell[0], cell[1], RECIPES[cell[2]].cfg())
        yield name_of(cell), functools.partial(twice, run)
    for cell in BF16_CELLS + OTHER_BF16_CELLS:
        run = functools.partial(cell[0], cell[1], toy.half_cfg(cell[2]), dtype=torch.bfloat16)
        yield name_of(cell), functools.partial(twice, run)
    half = functools.partial(own_loop, "fsdp1", dtype=torch.bfloat16)
    yield "bf16-fsdp1", functools.partial(twice, functools.partial(half, RECIPES["sgd"].cfg()))
    yield "bf16-fsdp1-average", functools.partial(twice, functools.partial(half, everything))
    for strategy in ("fsdp2", "zero2"):
        yield f"best-{strategy}", functools.partial(best_model, strategy)
    for strategy in ZERO:
        yield f"clip-{strategy}", lambda _, strategy=strategy: initialize(strategy, everything)
    for name, cfg in {"clip": Recipe(clip=True).cfg(), "average": everything}.items():
        run = functools.partial(accelerate, "fsdp1", cfg, wrap_late=True)
        yield f"late-fsdp1-{name}", functools.partial(twice, run)
    adamp = functools.partial(accelerate, "fsdp2", toy.compose("optimizer=adamp"))
    yield "late-fsdp2-adamp", functools.partial(twice, adamp)
    for count in (3, 4):
        yield f"experts-{count}", functools.partial(experts_on_fsdp2, count)
    by_hand = functools.partial(lightning, "fsdp2", everything, adapter=False)
    yield "lightning-by-hand", functools.partial(twice, by_hand)
    yield "outside", outside_the_model
    yield "plateau", plateau_on_unequal_metrics
    yield "ratios", lambda _: LOGGED_RATIOS


def main(root, *patterns):
    dist.init_process_group("gloo", timeout=TIMEOUT)
    results = {}
    for name, job in jobs():
        if patterns and not any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
            continue
        with warnings.catch_warnings(action="error", category=hydra_optim.OptimWarning):
            try:
                results[name] = job(Path(root, name))
            except hydra_optim.ConfigError as error:
                results[name] = f"refused: {error}"
            except (Exception, dcp.CheckpointException):
                results[name] = traceback.format_exc()
        print(f"finished {name}", flush=True)  # for finding a cell that hangs
        torch.save(results, Path(root, f"rank{dist.get_rank()}.pt"))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
