import numpy as np
import pytest
from PIL import ExifTags, Image

from hydra_optim import ConfigError, OptimWarning
from hydra_optim.training.data.images import ImageFiles
from tests.training.tasks import COLOURS, load, save_colour_classes, save_image

GREYS = np.array([[0, 50, 100], [150, 200, 255]], np.uint8)


def read(path):
    return np.asarray(ImageFiles([(path, 0)])[0][0])


@pytest.mark.parametrize("mode", ["RGB", "L", "LA", "P", "RGBA", "CMYK", "16 bits"])
def test_every_mode_gives_the_same_pixels(tmp_path, mode):
    deep = Image.fromarray(GREYS.astype(np.uint16) * 257)
    image = deep if mode == "16 bits" else Image.fromarray(GREYS).convert(mode)
    image.save(path := tmp_path / ("image.tif" if mode == "CMYK" else "image.png"))
    assert np.array_equal(read(path), np.stack([GREYS] * 3, axis=-1))


def test_transparent_pixels_are_white(tmp_path):
    Image.new("RGBA", (1, 1), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    assert read(tmp_path / "clear.png").tolist() == [[[255, 255, 255]]]


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(GREYS)).save(tmp_path / "turned.png", exif=exif)
    assert np.array_equal(read(tmp_path / "turned.png")[..., 0], GREYS)


@pytest.mark.parametrize("kept", [0, 20, 50, None])
def test_an_image_is_read_only_when_needed_and_named_if_broken(tmp_path, kept):
    save_colour_classes(tmp_path)
    examples = load("image_folder", root=tmp_path).train
    path = examples.rows[1][0]
    path.unlink() if kept is None else path.write_bytes(path.read_bytes()[:kept])
    assert examples[0][0].size == (8, 8)
    with pytest.raises(ConfigError, match=f"cannot read the image .*blue.{path.name}"):
        examples[1]


def contents(splits):
    return [
        [(image.getpixel((0, 0)), splits.classes[label]) for image, label in part]
        for part in (splits.train, splits.val)
    ]


def test_a_share_of_each_class_is_held_out(tmp_path):
    save_colour_classes(tmp_path)
    train, val = contents(load("image_folder", root=tmp_path))
    assert [name for _, name in val] == ["blue", "green", "red"]
    assert len(train) == 12 and len({*train, *val}) == 15
    assert all(np.argmax(pixel) == np.argmax(COLOURS[name]) for pixel, name in train + val)


@pytest.mark.filterwarnings("error")
def test_clutter_and_upper_case_change_nothing(tmp_path):
    clean, messy = tmp_path / "clean", tmp_path / ".messy [1]"
    save_colour_classes(clean)
    save_colour_classes(messy)
    for path in list(messy.glob("*/*.png")):
        path.rename(path.with_suffix(".PNG"))
    for name in (".ipynb_checkpoints/0.png", "__MACOSX/red/0.png", "red/.thumbnails/0.png"):
        save_image(messy / name)
    for name in ("red/._0.png", "red/.DS_Store", "blue/Thumbs.db", "README.txt"):
        (messy / name).write_text("clutter")
    assert contents(load("image_folder", root=messy)) == contents(load("image_folder", root=clean))


def test_files_that_are_left_out_are_named(tmp_path):
    save_colour_classes(tmp_path)
    (tmp_path / "red" / "phone.heic").touch()
    save_image(tmp_path / "loose.png")
    with pytest.warns(OptimWarning, match=r"loose.png, red.phone.heic"):
        load("image_folder", root=tmp_path)


def test_a_given_split_keeps_the_training_labels(tmp_path):
    save_colour_classes(tmp_path / "Train")
    save_image(tmp_path / "val" / "red" / "0.png")
    splits = load("image_folder", root=tmp_path)
    assert (len(splits.train), [label for _, label in splits.val]) == (15, [2])
    save_image(tmp_path / "val" / "Green" / "0.png")
    with pytest.raises(ConfigError, match=r"the class 'Green' is in .* Did you mean 'green'"):
        load("image_folder", root=tmp_path)


@pytest.mark.parametrize(
    ("train", "val"),
    [("training_set", "test_set"), ("seg_train", "seg_test"), ("TrainData", "val2017")],
)
def test_splits_are_known_by_a_word_of_their_names(tmp_path, train, val):
    save_colour_classes(tmp_path / train)
    save_colour_classes(tmp_path / val, count=2)
    splits = load("image_folder", root=tmp_path)
    assert (splits.classes, len(splits.train), len(splits.val)) == (sorted(COLOURS), 15, 6)


def test_splits_without_classes_are_not_taken_for_classes(tmp_path):
    for name in ("training_set/cat.0.png", "training_set/dog.0.png", "test_set/0.png"):
        save_image(tmp_path / name)
    with pytest.raises(ConfigError, match="training_set needs a subfolder of images for each"):
        load("image_folder", root=tmp_path)


@pytest.mark.filterwarnings("error")
def test_a_class_may_have_such_a_word(tmp_path):
    for name in ("bus", "test_tube", "toy_train"):
        save_image(tmp_path / name / "0.png")
        save_image(tmp_path / name / "1.png")
    assert load("image_folder", root=tmp_path).classes == ["bus", "test_tube", "toy_train"]


def test_a_class_may_be_called_train(tmp_path):
    for name in ("bus/0.png", "bus/1.png", "train/0.png", "train/1.png"):
        save_image(tmp_path / name)
    assert load("image_folder", root=tmp_path).classes == ["bus", "train"]
    save_image(tmp_path / "train" / "steam" / "0.png")
    with pytest.raises(ConfigError, match="could be a class or the training split"):
        load("image_folder", root=tmp_path)


def test_a_folder_without_classes_is_refused(tmp_path):
    save_image(tmp_path / "0.png")
    with pytest.raises(ConfigError, match="needs a subfolder of images for each"):
        load("image_folder", root=tmp_path)
