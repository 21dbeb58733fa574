import gzip
import struct

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision.datasets import FashionMNIST

from hydra_optim import ConfigError
from tests.training.tasks import load, save_colour_classes


def test_the_digits_are_whole_and_their_split_is_fixed():
    splits = load("digits")
    train, val = ({image.tobytes() for image, _ in part} for part in (splits.train, splits.val))
    assert (len(train), len(val), train & val) == (1438, 359, set())
    labels = np.concatenate([splits.train.labels, splits.val.labels])
    # As UCI's description counts them.
    assert np.bincount(labels).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    np.random.seed(1)
    assert np.array_equal(load("digits").val.pixels, splits.val.pixels)


def save_idx(folder, compress):
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for split, count in (("train", 6), ("t10k", 4)):
        for name, shape in (("images-idx3", (count, 28, 28)), ("labels-idx1", (count,))):
            content = struct.pack(f">{len(shape) + 1}I", 0x800 + len(shape), *shape)
            content += random.integers(10, size=shape, dtype=np.uint8).tobytes()
            path = folder / f"{split}-{name}-ubyte{'.gz' * compress}"
            path.write_bytes(gzip.compress(content) if compress else content)


@pytest.mark.parametrize("layout", ["archives", "torchvision"])
def test_fashion_mnist_reads_as_torchvision_does_and_writes_nothing(tmp_path, layout):
    save_idx(tmp_path / "archives", compress=True)
    save_idx(tmp_path / "torchvision" / "FashionMNIST" / "raw", compress=False)
    files = set(tmp_path.rglob("*"))
    splits = load("fashion_mnist", root=tmp_path / layout)
    for ours, train in ((splits.train, True), (splits.val, False)):
        theirs = FashionMNIST(tmp_path / "torchvision", train=train)
        assert [(image.tobytes(), label) for image, label in ours] == [
            (image.tobytes(), label) for image, label in theirs
        ]
    assert splits.classes[9] == "Ankle boot"
    assert set(tmp_path.rglob("*")) == files


def test_a_truncated_archive_is_named(tmp_path):
    save_idx(tmp_path / "data", compress=True)
    path = tmp_path / "data" / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ConfigError, match=r"cannot read .*t10k-images-idx3-ubyte\.gz"):
        load("fashion_mnist", root=tmp_path / "data")


def test_another_torchvision_dataset_validates_on_its_second_split(tmp_path):
    for split, count in (("train", 3), ("val", 2)):
        save_colour_classes(folder := tmp_path / "imagenette2-160" / split, count)
        for name, synset in (("red", "n01440764"), ("green", "n02102040"), ("blue", "n02979186")):
            for image in list((folder / name).iterdir()):
                image.rename(image.with_suffix(".JPEG"))
            (folder / name).rename(folder / synset)
    splits = load("torchvision", name="Imagenette", root=tmp_path, args={"size": "160px"})
    assert (len(splits.train), len(splits.val)) == (9, 6)
    assert splits.classes == ["tench", "English springer", "cassette player"]


def test_one_dataset_of_the_users_is_split_and_keeps_its_classes(tmp_path):
    save_colour_classes(tmp_path)
    splits = load("custom", target="torchvision.datasets.ImageFolder", root=tmp_path, val_share=0.4)
    assert (len(splits.train), len(splits.val), splits.classes) == (9, 6, ["blue", "green", "red"])
    assert not set(splits.train.indices) & set(splits.val.indices)


def pair(image_size=1):
    return [TensorDataset(torch.zeros(n, image_size), torch.arange(n)) for n in (3, 4)]


def test_a_pair_of_the_users_is_kept_and_its_classes_are_counted():
    splits = load("custom", target=f"{__name__}.pair", image_size=7)
    assert (len(splits.train), len(splits.val), len(splits.classes)) == (3, 4, 4)
    assert splits.train[0][0].shape == (7,)


def examples(kind):
    return {
        "dicts": [{"image": torch.zeros(1), "label": 0}] * 5,
        "regression": [(torch.zeros(1), 0.5)] * 5,
        "stream": iter([]),
        "one": [(torch.zeros(1), 0)],
        "two": [(torch.zeros(1), 0)] * 2,
    }[kind]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("dicts", "example of type dict. Return a pair"),
        ("regression", r"type \(Tensor, float\)"),
        ("stream", "gave a list_iterator. Return a dataset"),
        ("one", "too few examples"),
        ("two", "example of type Tensor"),
    ],
)
def test_a_dataset_of_another_shape_is_explained(kind, message):
    with pytest.raises(ConfigError, match=message):
        load("custom", target=f"{__name__}.examples", kind=kind)
