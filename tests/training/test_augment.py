import signal

import pytest
import torch
from torch.nn.functional import cross_entropy

from hydra_optim.training.app import main
from hydra_optim.training.ranks import Ranks
from hydra_optim.training.runs.results import read_result
from hydra_optim.training.settings import AugmentSettings, Settings, TrainerSettings
from hydra_optim.training.tasks.batches import training_batches, validation_batches
from tests.training.helpers import refusal, train
from tests.training.tasks import COLOURS, save_noisy_classes, task_of
from tests.training.toys import TOY, after_step, assert_same_run

pytestmark = pytest.mark.usefixtures("no_curves")

CPU = torch.device("cpu")
STRONG = {"crop_scale": 0.5, "hflip": 0.5, "auto_augment": "rand-m9-mstd0.5-inc1"}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    save_noisy_classes(root := tmp_path_factory.mktemp("photos"), count=5)
    return root


def settings(size, **augment):
    trainer = TrainerSettings(1, size, 1, "fp32", "cpu", False, False, 0, False)
    return Settings(trainer, 0, AugmentSettings(**augment))


def classifier(photos, **keys):
    keys |= {"model__name": "test_resnet", "data__root": photos, "data__image_size": 16}
    return task_of("timm", "image_folder", **keys)


def first_batch(task, size=12, ranks=None, **augment):
    chosen = settings(size, **augment)
    task.augment(chosen.augment)
    return next(training_batches(task, chosen, ranks or Ranks(CPU), 0))


@pytest.mark.parametrize("preset", ["light", "strong"])
def test_a_resume_is_exact_at_any_number_of_workers(tmp_path, photos, preset):
    data = ("data=image_folder", f"data.root={photos}", "data.image_size=16")
    model = ("model=timm", "model.name=test_resnet", "+model.args.drop_rate=0.2")
    run = (*model, *data, f"augment={preset}", "trainer.max_steps=4", "trainer.batch_size=5")
    train(tmp_path / "unbroken", *run)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        after_step(patch, 2, lambda trainer: signal.raise_signal(signal.SIGTERM))
        train(tmp_path / "run", *run)
    main([f"resume={tmp_path / 'run'}", "trainer.workers=2"])
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert train(tmp_path / "plain", *run, "augment=none") != read_result(tmp_path / "run")


def test_a_flip_is_the_mirror_image_and_validation_has_none(photos):
    plain, flipped = classifier(photos), classifier(photos)
    for task in (plain, flipped):
        task.train_set.examples = [(i.crop((0, 0, 16, 16)), c) for i, c in task.splits.train]
    expected = first_batch(plain)["images"].flip(-1)
    assert torch.equal(first_batch(flipped, hflip=1)["images"], expected)
    held = (next(validation_batches(t, settings(9, hflip=1), CPU)) for t in (plain, flipped))
    torch.testing.assert_close(*held, rtol=0, atol=0)


@pytest.mark.parametrize("channels", [3, 1])
def test_an_example_is_drawn_anew_each_epoch_and_alike_on_any_rank(photos, channels):
    task = classifier(photos, model__args={"in_chans": channels})
    two_epochs = first_batch(task, 24, **STRONG)["images"]
    assert len(two_epochs.unique(dim=0)) == 24
    halves = [first_batch(task, 24, Ranks(CPU, rank, 2), **STRONG)["images"] for rank in (0, 1)]
    assert torch.equal(torch.cat(halves), two_epochs)


def test_mixup_mixes_images_and_labels_alike_and_smoothing_reaches_the_loss(photos):
    plain, task = first_batch(classifier(photos)), classifier(photos)
    mixed = first_batch(task, mixup=5, label_smoothing=0.1)
    labels = torch.eye(3)[plain["labels"]]
    share = mixed["labels"].amax(1).min()
    share = share if (mixed["labels"] * labels).sum(1).min() > 0.5 else 1 - share
    assert 0.05 < share < 0.95
    for key, rows in (("images", plain["images"]), ("labels", labels)):
        torch.testing.assert_close(mixed[key], share * rows + (1 - share) * rows.flip(0))
    expected = cross_entropy(task.model(mixed["images"]), 0.9 * mixed["labels"] + 0.1 / 3)
    torch.testing.assert_close(task.loss(task.model, mixed), expected)


def test_two_views_of_one_image_are_not_each_others_negatives(photos):
    rows = [
        f"{name}/{n}.png,{name} {n} {view}" for name in COLOURS for n in (0, 1) for view in "ab"
    ]
    (table := photos / "table.csv").write_text("\n".join(["image,caption", *rows]))
    keys = {"data__path": table, "data__val_path": table, "data__image_size": 32}
    batch = first_batch(task_of("two_tower", "captions", **keys), mixup=1, **STRONG)
    assert (len(batch["images"].unique(dim=0)), len(batch["image_ids"].unique())) == (12, 6)


def test_tensors_cannot_take_image_transforms(tmp_path, capsys):
    message = refusal(capsys, *TOY, "augment=light", f"hydra.run.dir={tmp_path}")
    assert "the data gives tensors" in message
