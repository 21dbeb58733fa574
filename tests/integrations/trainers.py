"""Each trainer behind one signature, wired to the library by the docs' own lines.

Every run saves a checkpoint after step 4 of 8, which is between two syncs of Lookahead's k=3.
"""

from dataclasses import dataclass

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from transformers import Trainer, TrainingArguments

import hydra_optim
from tests.integrations import toy_trainers  # noqa: F401  (for its order of batches)
from tests.integrations.examples import blocks, run, shared_setup, weights

SAVED_STEP = 4


@dataclass
class Job:
    overrides: list[str]
    precision: str = "fp32"
    device: str = "cpu"
    clip: float | None = None
    resume: bool = False

    def setup(self):
        names = shared_setup(cfg=hydra_optim.compose(*self.overrides))
        names["forwards"] = forwards = []
        names["model"].register_forward_pre_hook(lambda *_: forwards.append(1))
        return names


@dataclass
class Outcome:
    weights: torch.Tensor
    optimizer: torch.optim.Optimizer
    steps_run: int


def outcome(names, optimizer):
    return Outcome(weights(names["model"]), optimizer, len(names["forwards"]))


def remaining_steps(names, job):
    steps = list(enumerate(list(names["loader"]) * names["epochs"], start=1))
    return steps[SAVED_STEP:] if job.resume else steps


def own_loop(job):
    names = job.setup()
    model = names["model"].to(job.device)
    run(blocks("Your own loop")[0], names)
    optimizer, scheduler = names["optimizer"], names["scheduler"]
    scaler = torch.amp.GradScaler(job.device, enabled=job.precision == "fp16")
    dtype = torch.float16 if job.precision == "fp16" else torch.bfloat16
    parts = [model, optimizer, scheduler, scaler]
    if job.resume:
        for part, state in zip(parts, torch.load("saved.pt", weights_only=True), strict=True):
            part.load_state_dict(state)
    for step, batch in remaining_steps(names, job):
        with torch.autocast(job.device, dtype, enabled=job.precision != "fp32"):
            loss = model(**{key: value.to(job.device) for key, value in batch.items()}).loss
        scaler.scale(loss).backward()
        if job.clip:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        if step == SAVED_STEP:
            torch.save([part.state_dict() for part in parts], "saved.pt")
    return outcome(names, optimizer)


def lightning(job):
    names = run(blocks("Lightning without the adapter")[0], job.setup())
    precision = {
        "precision": {"fp32": "32", "bf16": "bf16-mixed", "fp16": "16-mixed"}[job.precision]
    }
    if (job.precision, job.device) == ("fp16", "cpu"):  # Lightning would fall back to bf16
        precision = {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))}
    trainer = names["L"].Trainer(
        max_epochs=names["epochs"],
        accelerator=job.device,
        devices=1,
        gradient_clip_val=job.clip,
        callbacks=ModelCheckpoint(".", "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **precision,
    )
    module = names["Module"](names["model"], names["cfg"])
    trainer.fit(module, names["loader"], ckpt_path="epoch=1.ckpt" if job.resume else None)
    return outcome(names, trainer.optimizers[0])


def hugging_face(job):
    AcceleratorState._reset_state(reset_partial_state=True)
    names = job.setup()
    names["Trainer"] = Trainer
    names["model"].accepts_loss_kwargs = False  # or version 4 scales the loss by 7/8
    names["args"] = TrainingArguments(
        "run",
        max_steps=names["total_steps"],
        per_device_train_batch_size=2,
        max_grad_norm=job.clip or 0,
        bf16=job.precision == "bf16",
        fp16=job.precision == "fp16",
        use_cpu=job.device == "cpu",
        save_steps=SAVED_STEP,
        disable_tqdm=True,
    )
    run(blocks("Hugging Face Trainer without the adapter")[1], names)
    names["trainer"].train(f"run/checkpoint-{SAVED_STEP}" if job.resume else None)
    return outcome(names, names["optimizer"])


def accelerate(job):
    AcceleratorState._reset_state(reset_partial_state=True)
    names = job.setup()
    precision = "no" if job.precision == "fp32" else job.precision
    names["accelerator"] = accelerator = Accelerator(
        mixed_precision=precision, cpu=job.device == "cpu"
    )
    run(blocks("accelerate")[1], names)
    model, optimizer = names["model"], names["optimizer"]
    if job.resume:
        accelerator.load_state("saved")
    for step, batch in remaining_steps(names, job):
        accelerator.backward(model(**batch).loss)
        if job.clip:
            accelerator.clip_grad_norm_(model.parameters(), job.clip)
        optimizer.step()
        names["scheduler"].step()
        optimizer.zero_grad()
        if step == SAVED_STEP:
            accelerator.save_state("saved")
    return outcome(names, optimizer)


TRAINERS = [own_loop, lightning, hugging_face, accelerate]
