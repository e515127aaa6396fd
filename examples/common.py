"""Shared helpers for argument parsing, CSV input, timing, gradient descent and plotting."""

import argparse
import sys
import timeit
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.metrics import roc_auc_score, roc_curve

Array = NDArray[np.float64]

TIMING_ROUND_COUNT = 3  # Interruptions only add time, so the fastest round is reported.

plt.switch_backend("agg")


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the --plots option, which every example accepts."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--plots",
        type=Path,
        default="plots",
        metavar="DIR",
        help="the output directory (default: plots)",
    )
    return parser


@contextmanager
def exit_on_file_error(path: Path) -> Iterator[None]:
    """Exit with a one-line message if reading, validating or writing `path` fails."""
    try:
        yield
    except (OSError, EOFError, ValueError) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        sys.exit(f"{path}: {cause}")


def read_csv(path: Path, target: str | None) -> tuple[pd.DataFrame, pd.Series]:
    """Return the features and the labels of a CSV file.

    `target` names the label column. If it is None, the file has no header, and the labels are in
    the last column.
    """
    table = pd.read_csv(
        path, header=0 if target else None, index_col=False, skipinitialspace=True, low_memory=False
    )
    if not target:
        table.columns += 1  # Error messages number the columns from 1.
    elif target not in table:
        names = list(table.columns)
        raise ValueError(f"no target column {target!r} in the comma-separated header {names}")
    if table.empty or table.shape[1] < 2:
        raise ValueError("expected comma-separated rows of features and a label")
    reject_invalid_cells(table, table.isna(), "a missing value")
    labels = table.pop(target or table.columns[-1])
    features = table.apply(pd.to_numeric, errors="coerce").astype(float)
    reject_invalid_cells(table, ~np.isfinite(features), "a non-numeric value")
    return features, labels


def reject_invalid_cells(table: pd.DataFrame, is_invalid: pd.DataFrame, description: str) -> None:
    """Raise ValueError for the first cell of `table` where `is_invalid` is True, if any."""
    rows, columns = np.nonzero(is_invalid.to_numpy())
    if len(rows):
        value = table.iat[rows[0], columns[0]]
        name = table.columns[columns[0]]
        raise ValueError(f"column '{name}' has {description} ({value}) in data row {rows[0] + 1}")


def encode_binary_labels(labels: NDArray) -> NDArray[np.intp]:
    """Encode two classes as 0 and 1. The label that sorts last becomes 1."""
    classes, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if len(classes) != 2:
        raise ValueError(f"the labels must take two values, not {len(classes)}")
    if counts.min() < 2:
        raise ValueError("each class needs rows for training and for testing, but one has 1 row")
    return codes


def measure_seconds(function: Callable[[], object], call_count: int = 1) -> float:
    """Return the seconds per call of `function`, in the fastest round of `call_count` calls."""
    return min(timeit.repeat(function, number=call_count, repeat=TIMING_ROUND_COUNT)) / call_count


def run_gradient_descent(
    gradient: Callable[[Array], Array], start: Array, learning_rate: float, step_count: int
) -> Array:
    """Return the iterates as rows: `start`, then the point after each step."""
    history = [start]
    for _ in range(step_count):
        history.append(history[-1] - learning_rate * gradient(history[-1]))
    return np.array(history)


def plot_roc(axes: Axes, y: NDArray, scores: dict[str, Array], title: str) -> None:
    """Plot each model's ROC curve. Later lines are thinner, so that equal curves stay visible."""
    for index, (name, score) in enumerate(scores.items()):
        false_positive_rate, true_positive_rate, _ = roc_curve(y, score)
        label = f"{name}, AUC {roc_auc_score(y, score):.3f}"
        axes.plot(
            false_positive_rate,
            true_positive_rate,
            linewidth=2 * (len(scores) - index) - 1,
            label=label,
        )
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(xlabel="false-positive rate", ylabel="true-positive rate", title=title)
    axes.legend(loc="lower right")


def plot_times(axes: Axes, times: Mapping[Any, float], unit: str, title: str) -> None:
    """Draw one labelled bar for each backend."""
    axes.bar_label(axes.bar(list(times), list(times.values())), fmt="%.1f")
    axes.margins(y=0.1)
    axes.set(ylabel=unit, title=title)


def save_figure(figure: Figure, output_directory: Path, name: str) -> None:
    """Write `figure` to `output_directory/name.png`, and close it."""
    path = output_directory / f"{name}.png"
    figure.set_layout_engine("constrained")
    with exit_on_file_error(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, bbox_inches="tight")
    plt.close(figure)
    print(f"Saved {path}")
