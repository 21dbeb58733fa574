import math

import pytest
from PIL import Image

from hydra_optim.training.reports import subject
from hydra_optim.training.reports.metrics import MetricsLog
from hydra_optim.training.reports.plots import plot_curves, plot_schedule

pytestmark = pytest.mark.filterwarnings("error")


def panels(figure):
    return {axes.get_title("left"): axes for axes in figure.axes}


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_curves_show_each_logged_number(tmp_path, drawn):
    log = MetricsLog(tmp_path)
    log.write(1, {"train_loss": 2, "lr/a": 1, "lr/b/c": 0.1, "update_ratio/b/c": 3})
    log.write(2, {"train_loss": -1, "lr/a": 2, "lr/b/c": 0.2, "val_accuracy": 0.5})
    plot_curves(tmp_path)
    axes = panels(drawn[0])
    points = {title: [line.get_xydata().tolist() for line in axes[title].lines] for title in axes}
    assert points["loss"] == [[[1, 2], [2, -1]]]
    assert points["validation accuracy"] == [[[2, 0.5]]]
    assert points["learning rate"] == [[[1, 1], [2, 2]], [[1, 0.1], [2, 0.2]]]
    assert points["update-to-weight ratio"] == [[[1, 3]]]
    assert (axes["loss"].get_yscale(), axes["learning rate"].get_yscale()) == ("linear", "log")
    assert legend(drawn[0]) == ["a", "b/c"]
    with Image.open(tmp_path / "curves.png") as image:
        assert image.format == "PNG"


@pytest.mark.parametrize("losses", [[], [math.nan], [1, 1e38, math.inf]])
def test_a_run_that_diverged_or_never_began_still_gets_curves(tmp_path, drawn, losses):
    log = MetricsLog(tmp_path)
    for step, loss in enumerate(losses):
        log.write(step, {"train_loss": loss, "lr/a": 0, "grad_norm/a": loss})
    plot_curves(tmp_path)
    assert len(panels(drawn[0])["loss"].lines) == bool(losses)


def test_names_are_not_maths_and_none_is_left_out(tmp_path, drawn):
    names = [r"$\nosuchcommand{$", "_private", "视觉"]
    plot_schedule({name: [0, 1] for name in names}, [0, 1], tmp_path / "schedule.png")
    assert legend(drawn[0]) == names


@pytest.mark.parametrize(("groups", "entries"), [(30, 30), (100, 50)])
def test_the_legend_of_many_groups_fits_below_the_panels(tmp_path, drawn, groups, entries):
    lrs = {f"{'long_name.' * 9}{index}": [0, 0.9**index] for index in range(groups)}
    plot_schedule(lrs, [0, 1], tmp_path / "schedule.png")
    figure = drawn[0]
    box = figure.legends[0].get_window_extent()
    assert len(set(legend(figure))) == entries
    assert box.x0 >= 0 and box.y0 >= 0
    assert box.y1 < figure.axes[0].get_window_extent().y0
    assert len({line.get_color() for line in figure.axes[0].lines}) == groups


@pytest.mark.parametrize("name", ["decay^{}", "no_decay+decay^{}+vision"])
def test_layers_are_drawn_against_depth(tmp_path, drawn, name):
    log = MetricsLog(tmp_path)
    for step, lr in enumerate([8, 16, 80]):
        log.write(step, {f"lr/{name.format(n)}": lr / 2**n for n in (2, 0, 1)} | {"lr/a^b": lr})
    plot_curves(tmp_path)
    axes = panels(drawn[0])["learning rate"]
    medians = [line.get_xydata().tolist() for line in axes.lines]
    assert medians == [[[0, 16], [1, 8], [2, 4]], [[0, 16], [2, 16]]]
    assert axes.get_xlabel() == "layers below the top"
    assert legend(drawn[0]) == [name.replace("^{}", ""), "a^b"]
    assert "bands: the middle 80%" in drawn[0].get_suptitle()


def test_a_dry_run_draws_each_layers_peak(tmp_path, drawn):
    plot_schedule({f"d^{n}": [0, 0.5**n, 0] for n in (1, 0)}, [0, 1, 2], tmp_path / "schedule.png")
    shape, peaks = ([line.get_xydata().tolist() for line in a.lines] for a in drawn[0].axes)
    assert (shape, peaks) == ([[[0, 0], [1, 1], [2, 0]]], [[[0, 1], [1, 0.5]]])


@pytest.mark.parametrize(
    ("model", "data", "size", "title"),
    [
        (
            "{kind: timm, name: resnet18, pretrained: true}",
            "{kind: torchvision, name: CIFAR10, root: sets}",
            10000,
            "pretrained resnet18 on CIFAR10, 10,000 validation examples",
        ),
        (
            "{vision: {name: vit}, text: {name: bert}}",
            "{kind: captions, path: a/$x$.csv}",
            None,
            "vit with bert on $x$.csv",
        ),
        ("{_target_: my.Net}", "{kind: image_folder, root: a/pets/}", None, "my.Net on pets"),
    ],
)
def test_the_title_says_what_was_trained(tmp_path, model, data, size, title):
    record = f"{{format: 1, overrides: [], origin: null, config: {{model: {model}, data: {data}}}}}"
    (tmp_path / "run.yaml").write_text(record)
    assert subject.title([subject.Subject.of_run(tmp_path, size)]) == title
