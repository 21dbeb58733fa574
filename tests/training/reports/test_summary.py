import csv
import io
import itertools
import math

import pytest

from hydra_optim.training.reports.caveats import caveats
from hydra_optim.training.reports.metrics import MetricsLog
from hydra_optim.training.reports.summary import JobResult, Summary
from hydra_optim.training.reports.summary_plot import plot_summary
from hydra_optim.training.reports.sweep_curves import plot_sweep_curves
from hydra_optim.training.runs.results import read_result
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("error")


def job(number, overrides, accuracy, loss=1.0, size=None):
    result = {"status": "finished", "steps": 5, "val_accuracy": accuracy, "val_loss": loss}
    result |= {"val_examples": size} if size else {}
    if isinstance(accuracy, str):
        result = {"status": "failed", "error": accuracy}
    return JobResult(number, f"sweep/{number}", overrides, result)


def grid(accuracies=None, size=None, **values):
    points = itertools.product(*(text.split() for text in values.values()))
    return Summary(
        [
            job(
                n,
                dict(zip(values, point, strict=True)),
                accuracies[n] if accuracies else n / 100,
                size=size,
            )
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
    diverged = JobResult(0, "0", {"lr": "9"}, {"status": "diverged", "val_accuracy": 0.9})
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


@pytest.mark.parametrize(
    ("key", "values", "accuracies", "advice"),
    [
        (
            "lr",
            "0.1 1e-3 0.01",
            [0.1, 0.9, 0.1],
            "lr=1e-3 lies at the edge of its range: try lower",
        ),
        ("lr", "1 2 null", [0.1, 0.9, 0.1], "try higher"),
        ("lr", "1 2 3", [0.1, 0.9, "boom"], None),
        ("lr_mult", "0 1", [0.9, 0.1], None),
        ("group.a.layer_decay", "0.5 1", [0.1, 0.9], None),
        ("optimizer", "sgd adam", [0.1, 0.9], None),
    ],
)
def test_a_best_at_the_edge_is_pointed_out(key, values, accuracies, advice):
    said = caveats(grid(accuracies, size=1000, **{key: values}))
    assert [advice in line for line in said] == [True] * bool(advice)


def test_a_lead_is_weighed_against_the_validation_sets_size():
    # 1.96 × sqrt((0.9 × 0.1 + 0.8 × 0.2) / n) is 0.098 for 100 examples, and 0.196 for 25.
    assert caveats(grid([0.9, 0.8], size=100, opt="a b")) == []
    assert caveats(grid([0.9, 0.8, 0.1], size=25, opt="a b c")) == [
        "The lead over rank 2 is within noise: 0.1000, where the validation set's size "
        "explains up to 0.1960."
    ]
    assert "no telling" in caveats(grid([0.9, 0.8], opt="a b"))[0]


def test_a_lead_is_weighed_against_the_seeds():
    # Each setting's variance is 0.0002, so the margin is t(2) = 4.30 times sqrt(0.0002).
    assert caveats(grid([0.9, 0.92, 0.83, 0.85], size=1000, opt="a b", seed="0 1")) == []
    (line,) = caveats(grid([0.9, 0.92, 0.85, 0.87], size=1000, opt="a b", seed="0 1"))
    assert line.endswith("0.0500, where the spread of the seeds explains up to 0.0608.")
    agreeing = grid([0.91, 0.91, 0.9, 0.9], size=100, opt="a b", seed="0 1")
    assert "within noise" in caveats(agreeing)[0]


@pytest.mark.parametrize(("seeds", "bars"), [("0", "standard error"), ("0 1", "over seeds")])
def test_the_plot_gives_the_caveats_and_says_what_its_bars_are(tmp_path, drawn, seeds, bars):
    plot_summary(grid(size=50, lr="1 2", seed=seeds), tmp_path / "summary.png")
    title = drawn[0].get_suptitle()
    assert "50 validation examples" in title and "edge" in title and "within noise" in title
    assert any(bars in text.get_text() for text in drawn[0].legends[0].get_texts())


def test_jobs_curves_are_overlaid_and_the_best_is_named_first(tmp_path, drawn):
    jobs = []
    for number, accuracy in enumerate([0.5, 0.9, "refused", 0.7]):
        folder = tmp_path / str(number)
        folder.mkdir()
        ratios = {"update_ratio/head": number, "update_ratio/d^0": 2, "update_ratio/d^1": number}
        MetricsLog(folder).write(5, {"train_loss": number, **ratios})
        jobs.append(
            JobResult(number, str(folder), {"lr": str(number)}, job(0, {}, accuracy).result)
        )
    (tmp_path / "3/metrics.csv").write_text("step\nnonsense\n")
    plot_sweep_curves(Summary(jobs), tmp_path / "curves.png")
    lines = {a.get_title("left"): [x.get_xydata().tolist() for x in a.lines] for a in drawn[0].axes}
    assert lines["training loss"] == lines["update ratio: head"] == [[[5, 1]], [[5, 0]]]
    assert lines["median update ratio: d"] == [[[0, 2], [1, 1]], [[0, 2], [1, 0]]]
    assert drawn[0].legends[0].get_texts()[0].get_text() == "1. lr=1 (0.9000)"


def test_a_released_run_folder_is_summarised(tmp_path, drawn):
    folder = ROOT / "tests/training/format_1"
    summary = Summary([JobResult(0, str(folder), {}, read_result(folder))])
    plot_sweep_curves(summary, tmp_path / "curves.png")
    assert " on " in drawn[0].get_suptitle() and "examples" not in drawn[0].get_suptitle()
    assert drawn[0].axes[0].lines
