"""A run's result in plain timm, scored on other data, and as the start of another run."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import yaml
from PIL import Image
from torch.nn.functional import cross_entropy

from hydra_optim.training import load_model
from hydra_optim.training.app import main
from hydra_optim.training.reports.metrics import read_metrics
from hydra_optim.training.runs.results import read_result
from tests.training.helpers import refusal, skip_slow_parts, train
from tests.training.tasks import save_noisy_classes
from tests.training.toys import TOY, Net, final_weights, interrupt, last_checkpoint, train_toy

pytestmark = pytest.mark.usefixtures("no_curves")

CLASSES = ["blue", "green", "red"]
TIMM = ("model=timm", "model.name=test_resnet", "data=image_folder", "data.image_size=24")
SCORE = ("trainer.max_steps=0", "data=image_folder")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """photos/, test/, and run/, which has learnt a little."""
    root = tmp_path_factory.mktemp("made")
    save_noisy_classes(root / "photos", count=10)
    save_noisy_classes(root / "test", count=4, seed=1)
    with pytest.MonkeyPatch.context() as patch:
        skip_slow_parts(patch)
        train(root / "run", *TIMM, f"data.root={root}/photos", "weight_average.decay=0.5")
    return root


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plain_timm(run, folder):
    """The loss, and each file's likeliest class, with nothing of ours."""
    model = timm.create_model(f"local-dir:{run}/model", pretrained=True).eval()
    config = timm.data.resolve_model_data_config(model, use_test_size=True)
    transform, names = timm.data.create_transform(**config), model.pretrained_cfg["label_names"]
    files = sorted(folder.glob("*/*.png"))
    logits = model(torch.stack([transform(Image.open(file)) for file in files]))
    loss = cross_entropy(logits, torch.tensor([names.index(file.parent.name) for file in files]))
    return loss.item(), {str(f): names[row.argmax()] for f, row in zip(files, logits, strict=True)}


def predictions(folder):
    with (folder / "predictions.csv").open(newline="") as file:
        return {row["example"]: row["predicted"] for row in csv.DictReader(file)}


@pytest.mark.parametrize("init", ["", "weights.pt", "model", "model/model.safetensors"])
def test_a_test_folder_is_scored_whole_as_plain_timm_scores_it(made, tmp_path, init):
    result = train(tmp_path, *SCORE, f"data.root={made}/test", f"trainer.init={made}/run/{init}")
    loss, expected = plain_timm(made / "run", made / "test")
    assert (result["steps"], result["val_examples"]) == (0, 12)
    assert result["val_loss"] == pytest.approx(loss, rel=1e-5)
    assert predictions(tmp_path) == expected


def test_a_runs_own_data_is_scored_on_what_it_held_out(made, tmp_path):
    result = train(tmp_path, *SCORE, f"data.root={made}/photos", f"trainer.init={made}/run")
    assert result == read_result(made / "run") | {"steps": 0}


def test_a_test_folder_may_lack_classes(made, tmp_path):
    shutil.copytree(made / "test/red", tmp_path / "few/red")
    result = train(tmp_path / "run", *SCORE, "data.root=few", f"trainer.init={made}/run")
    assert result["val_loss"] == pytest.approx(plain_timm(made / "run", tmp_path / "few")[0])


def test_a_copied_model_folder_brings_its_classes_and_size(made, tmp_path):
    shutil.copytree(made / "run/model", "copy")
    model = ("model=timm", "model.name=test_resnet", "trainer.init=copy")
    result = train(tmp_path / "run", *model, *SCORE, f"data.root={made}/test")
    assert result["val_loss"] == pytest.approx(plain_timm(made / "run", made / "test")[0])


@pytest.mark.parametrize(
    "model",
    [
        ("model.name=test_vit", "data.image_size=32", "+model.args.depth=1", "trainer.keep=model"),
        (
            "model=custom",
            "model._target_=timm.create_model",
            "+model.model_name=test_resnet",
            "+model.num_classes=3",
        ),
    ],
)
def test_other_timm_models_load_too(made, tmp_path, model):
    shutil.copytree(made / "photos", "split/train")
    shutil.copytree(made / "test", "split/val")
    preset = TIMM[2:] if "model=custom" in model else TIMM
    result = train(tmp_path / "run", *preset, *model, "data.root=split", "trainer.max_steps=1")
    assert result["val_loss"] == pytest.approx(plain_timm(tmp_path / "run", made / "test")[0])
    assert bool(list(tmp_path.rglob("*.pt"))) == ("trainer.keep=model" not in model)

    loaded = load_model("run")
    image = loaded.transform(Image.open(made / "test/red/0.png"))[None]
    theirs = timm.create_model("local-dir:run/model", pretrained=True).eval()
    assert torch.equal(loaded.model(image), theirs(image))
    assert loaded.classes == CLASSES


def test_training_goes_on_from_a_run_with_a_new_optimizer(tmp_path):
    first = train_toy(tmp_path / "first")
    train_toy(tmp_path / "unbroken", "trainer.init=first")
    assert read_metrics(tmp_path / "unbroken")[0]["val_loss"] == first["val_loss"]
    assert last_checkpoint(tmp_path / "unbroken")["optimizer"]["state"][0]["step"] == 12

    interrupt(tmp_path / "run", 5, "trainer.init=first")
    shutil.rmtree("first")
    main(["resume=run"])
    assert read_result(tmp_path / "run") == read_result(tmp_path / "unbroken")


def test_a_resume_keeps_the_model_and_size_that_init_brought(made, tmp_path):
    shutil.copytree(made / "run", "first")
    train(tmp_path / "run", "data=image_folder", f"data.root={made}/photos", "trainer.init=first")
    shutil.rmtree("first")
    main(["resume=run", "trainer.max_steps=4"])
    config = json.loads((tmp_path / "run/model/config.json").read_text())
    assert config["pretrained_cfg"]["input_size"] == [3, 24, 24]


@pytest.mark.parametrize("names", [("blue", "green", "rose"), ("blue", "green")])
def test_a_head_for_other_classes_is_replaced(made, tmp_path, capsys, names):
    for old, new in zip(CLASSES, names, strict=False):
        shutil.copytree(made / "photos" / old, f"other/{new}")
    frozen = ("group=linear_probe", "optimizer.lr=0", "trainer.max_steps=1", "seed=1")
    train(tmp_path / "run", *TIMM, "data.root=other", f"trainer.init={made}/run", *frozen)
    said = "The head is replaced (fc.weight, fc.bias), as the classes differ: gone: 'red'"
    assert said in capsys.readouterr().out
    old, new = final_weights(made / "run"), final_weights(tmp_path / "run")
    differ = [name for name in old if not torch.equal(old[name], new[name])]
    assert (differ, len(new["fc.bias"])) == (["fc.weight", "fc.bias"], len(names))


def test_a_bare_files_head_is_replaced_if_its_size_differs(made, tmp_path, capsys):
    weights = timm.create_model("test_resnet", num_classes=7).state_dict()
    torch.save({"state_dict": {f"module.{name}": w for name, w in weights.items()}}, "theirs.pth")
    train(tmp_path / "run", *TIMM, *SCORE, f"data.root={made}/test", "trainer.init=theirs.pth")
    assert "scores of a new, untrained head" in capsys.readouterr().err
    assert torch.equal(final_weights(tmp_path / "run")["conv1.0.weight"], weights["conv1.0.weight"])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda weights: weights.pop("head.bias"), "head.bias is absent there and (3,) here"),
        (lambda weights: weights.update(extra=torch.ones(2)), "extra is (2,) there and absent"),
        (lambda weights: weights.update({"body.0.bias": torch.ones(3)}), "(3,) there and (15,)"),
        (lambda weights: weights.update(code=print), "not made of tensors and plain data"),
    ],
)
def test_weights_that_do_not_match_are_refused(tmp_path, capsys, change, expected):
    weights = Net(3).state_dict()
    change(weights)
    torch.save(weights, "weights.pth")
    assert expected in refusal(capsys, *TOY, "trainer.init=weights.pth")
    assert not (tmp_path / "outputs").exists()


def test_damaged_weights_are_refused(made, capsys):
    weights = shutil.copytree(made / "run", Path("run")) / "weights.pt"
    weights.write_bytes(weights.read_bytes().replace(b"/data/0", b"/data/1", 1))
    assert "weights.pt is truncated or damaged" in refusal(capsys, "trainer.init=run")


def test_an_unfinished_run_gives_its_checkpoint(tmp_path, capsys):
    interrupt(tmp_path / "first", 4)
    result = train_toy(tmp_path / "run", "trainer.init=first", "trainer.max_steps=0")
    assert "Taking the weights of step-000000004.pt" in capsys.readouterr().err
    assert result["val_loss"] == read_metrics(tmp_path / "first")[-1]["val_loss"]


def test_a_run_that_recorded_no_inputs_is_scored_at_its_own_size(made, tmp_path):
    record = shutil.copytree(made / "run", tmp_path / "old") / "run.yaml"
    stored = yaml.safe_load(record.read_text())
    record.write_text(
        yaml.safe_dump({k: stored[k] for k in stored if k not in ("inputs", "options")})
    )
    result = train(tmp_path / "run", *SCORE, f"data.root={made}/photos", "trainer.init=old")
    assert result == read_result(made / "run") | {"steps": 0}


def test_the_classes_are_printed_and_a_resume_is_held_to_them(made, tmp_path, capsys):
    shutil.copytree(made / "photos", "photos")
    train(tmp_path / "run", *TIMM, "data.root=photos", "trainer.max_steps=1")
    said = (
        "24 examples to train on, 6 to validate on, at 24 × 24 pixels\n3 classes: blue, green, red"
    )
    assert said in capsys.readouterr().out
    Path("photos/blue").rename("photos/sky")
    assert "(gone: 'blue'; new: 'sky')" in refusal(capsys, "resume=run", "trainer.max_steps=2")
    Path("photos/sky").rename("photos/blue")
    Path("photos/blue/0.png").unlink()
    main(["resume=run", "trainer.max_steps=2"])
    assert "had 24 examples to train on, and now has 23" in capsys.readouterr().err


def test_all_unreadable_images_are_named_at_once(made, capsys):
    shutil.copytree(made / "photos", "photos")
    broken = [f"{name}/{index}.png" for name in ("green", "red") for index in range(10)]
    for name in broken:
        Path("photos", name).write_bytes(b"<html>")
    message = refusal(capsys, *TIMM, "data.root=photos")
    assert "cannot read 20 images" in message
    assert all(name in message for name in broken)
