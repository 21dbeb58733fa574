"""predictions.csv: what a classifier made of each example that it was scored on."""

from pathlib import Path

from hydra_optim.training.data.images import ImageFiles
from hydra_optim.training.reports.spreadsheet_csv import csv_bytes
from hydra_optim.training.tasks.task import Classification
from hydra_optim.tuning.files import replacing


def write_predictions(folder: Path, task: Classification) -> None:
    examples, names = task.splits.val, dict(enumerate(task.splits.classes or ()))
    rows: list[list[object]] = [["example", "label", "predicted", "probability"]]
    for index, (label, predicted, probability) in enumerate(task.predictions):
        example = str(examples.rows[index][0]) if isinstance(examples, ImageFiles) else index
        rows.append([example, names[label], names.get(predicted, predicted), f"{probability:.6f}"])
    with replacing(folder / "predictions.csv") as file:
        file.write(csv_bytes(rows))
