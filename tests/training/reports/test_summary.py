import csv
import io
import itertools
import math

import pytest

from hydra_optim.training.reports.summary import Job, Summary
from hydra_optim.training.reports.summary_plot import plot_summary

pytestmark = pytest.mark.filterwarnings("error")


def job(number, overrides, accuracy, loss=1.0):
    result = {"status": "finished", "steps": 5, "val_accuracy": accuracy, "val_loss": loss}
    if isinstance(accuracy, str):
        result = {"status": "failed", "error": accuracy}
    return Job(number, f"sweep/{number}", overrides, result)


def grid(accuracies=None, **values):
    points = itertools.product(*(text.split() for text in values.values()))
    return Summary(
        [
            job(n, dict(zip(values, point, strict=True)), accuracies[n] if accuracies else n / 100)
            for n, point in enumerate(points)
        ]
    )


def rows(summary):
    return list(csv.DictReader(io.StringIO(summary.csv().decode(), newline="")))


def ticks(axes):
    return [text.get_text() for text in axes.get_xticklabels()]


def test_seeds_are_averaged_and_the_best_mean_leads():
    summary = grid([0.5, 0.9, 0.8, 0.8], lr="0.1 0.2", seed="0 1", fixed="yes")
    assert summary.table().splitlines() == [
        "rank  lr   mean ± std       seed  val_accuracy  val_loss  status    job",
        "1     0.2  0.8000 ± 0.0000  0     0.8000        1.0000    finished  2",
        "                            1     0.8000        1.0000    finished  3",
        "2     0.1  0.7000 ± 0.2828  0     0.5000        1.0000    finished  0",
        "                            1     0.9000        1.0000    finished  1",
    ]
    first = rows(summary)[0]
    assert [row["rank"] for row in rows(summary)] == ["2", "2", "1", "1"]
    assert (first["lr"], first["seed"], first["fixed"], first["seeds"]) == ("0.1", "0", "yes", "2")
    assert float(first["val_accuracy_mean"]) == pytest.approx(0.7)
    assert float(first["val_accuracy_std"]) == pytest.approx(math.sqrt(0.08))


def test_a_lucky_survivor_does_not_win():
    summary = grid(["boom", "boom", 0.99, "boom", 0.5, 0.6], lr="3 2 1", seed="0 1")
    assert [row["rank"] for row in rows(summary)] == ["", "", "2", "2", "1", "1"]
    assert "0.9900 (1 of 2)" in summary.table()
    assert summary.table().endswith("\n\njob 0, 1, 3: boom")


def test_the_last_accuracy_before_a_divergence_is_not_ranked():
    diverged = Job(0, "0", {"lr": "9"}, {"status": "diverged", "val_accuracy": 0.9})
    summary = Summary([diverged, job(1, {"lr": "1"}, 0.2)])
    assert [row["rank"] for row in rows(summary)] == ["", "1"]


def test_the_lower_loss_breaks_a_tie():
    summary = Summary([job(0, {"lr": "1"}, 0.5, loss=2), job(1, {"lr": "2"}, 0.5, loss=1)])
    assert [row["rank"] for row in rows(summary)] == ["2", "1"]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(1)", " =1", "\t=1", "-1+1"])
def test_text_never_becomes_a_formula(text):
    (row,) = rows(Summary([job(0, {"note": text}, text)]))
    assert row["note"] == row["error"] == f"'{text}"


@pytest.mark.parametrize("text", ["-1", "-0.5", "-1e-05", "+2", 'a,"b"\nc', "[a,b]", "层"])
def test_numbers_and_harmless_text_are_stored_unchanged(text):
    (row,) = rows(Summary([job(0, {"note": text}, 0.5, loss=-3.5)]))
    assert (row["note"], row["val_loss"]) == (text, "-3.5")


@pytest.mark.parametrize(
    ("values", "scale"),
    [("1 0.01 0.1", "log"), ("0 0.01 0.1 1", "symlog"), ("1 5 10", "linear"), ("-9 1", "linear")],
)
def test_one_number_is_a_line_on_a_fitting_axis(tmp_path, drawn, values, scale):
    plot_summary(grid(lr=values), tmp_path / "summary.png")
    (axes,) = drawn[0].axes
    expected = sorted([float(value), n / 100] for n, value in enumerate(values.split()))
    assert axes.get_xscale() == scale
    assert axes.lines[0].get_xydata().tolist() == expected
    assert ticks(axes) == sorted(values.split(), key=float)


def test_names_keep_their_order_and_are_not_maths(tmp_path, drawn):
    plot_summary(grid(name=r"sgd $\bad{$ null 1"), tmp_path / "summary.png")
    assert ticks(drawn[0].axes[0]) == ["sgd", r"$\bad{$", "null", "1"]


def test_two_keys_are_a_heat_map(tmp_path, drawn):
    summary = grid([0.1, 0.2, 0.3, 0.4, "boom", 0.6], opt="a b", lr="1 3 2")
    plot_summary(summary, tmp_path / "summary.png")
    axes = drawn[0].axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel(), ticks(axes)) == ("lr", "opt", ["1", "2", "3"])
    assert {text.get_position(): text.get_text() for text in axes.texts} == {
        (0, 0): "0.100",
        (2, 0): "0.200",
        (1, 0): "0.300",
        (0, 1): "0.400",
        (2, 1): "failed",
        (1, 1): "0.600",
    }


def test_a_third_key_splits_the_heat_maps(tmp_path, drawn):
    plot_summary(grid(opt="a b", lr="1 2 3", decay="0 1 2"), tmp_path / "summary.png")
    maps = [(axes.get_title("left"), len(axes.texts)) for axes in drawn[0].axes[:-1]]
    assert maps == [("opt=a", 9), ("opt=b", 9)]


def test_a_search_gets_a_panel_for_each_key(tmp_path, drawn):
    trials = [job(n, {"lr": str(3.1**-n), "decay": str(n / 7)}, n / 10) for n in range(6)]
    plot_summary(Summary(trials), tmp_path / "summary.png")
    panels = [(axes.get_xlabel(), axes.get_xscale()) for axes in drawn[0].axes]
    assert panels == [("lr", "log"), ("decay", "linear")]


@pytest.mark.parametrize(
    ("summary", "title"),
    [
        (grid([0.5]), "mean: 0.5000"),
        (grid([0.4, 0.6], seed="0 1"), "mean: 0.5000 ± 0.1414 over 2 seeds"),
        (grid(["boom"] * 2, lr="0.01 1"), "no job finished"),
        (grid(["boom"] * 4, lr="1 2", opt="a b"), "no job finished"),
    ],
)
def test_sweeps_with_little_to_compare(tmp_path, drawn, summary, title):
    plot_summary(summary, tmp_path / "summary.png")
    assert drawn[0].get_suptitle() == title
