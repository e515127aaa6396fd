"""Compare logistic regression with naive Bayes on text, and with a random forest on digits.

By default, the documents are synthetic and the digits are scikit-learn's data set.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from common import (
    Array,
    create_parser,
    encode_binary_labels,
    exit_on_file_error,
    plot_roc,
    read_csv,
    save_figure,
)
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.datasets import load_digits, load_svmlight_file
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import ConfusionMatrixDisplay, accuracy_score, roc_auc_score, roc_curve
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import BernoulliNB

import logit_kernels as lk

REPORTED_FPR = 0.2  # The true-positive rate is reported at this point of the ROC curve.
MIN_ROWS_PER_DIGIT = 5  # The training, validation and test splits each need every class.


def generate_triples() -> tuple[NDArray, NDArray]:
    """Return synthetic (document, word, count) rows, and each document's topic as 0 or 1."""
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=3000)
    rates = 5 / np.arange(10, 510) * rng.lognormal(sigma=0.4, size=(2, 500))
    counts = rng.poisson(rates[labels] * rng.lognormal(sigma=0.6, size=(len(labels), 1)))
    documents, words = counts.nonzero()
    return np.column_stack([documents + 1, words + 1, counts[documents, words]]), labels


def build_count_matrix(triples: NDArray, document_count: int) -> csr_array:
    """Return a document-by-word count matrix. Documents in `triples` are numbered from 1."""
    if triples.shape[1] != 3:
        raise ValueError("each line must hold three numbers: document, word and count")
    documents, words, counts = triples.T
    if documents.min() < 1 or documents.max() > document_count:
        raise ValueError(f"documents must be numbered from 1 to {document_count}, like the labels")
    vocabulary, columns = np.unique(words, return_inverse=True)
    return csr_array((counts, (documents - 1, columns)), shape=(document_count, len(vocabulary)))


def load_text(
    libsvm_path: Path | None, triple_paths: list[Path] | None
) -> tuple[csr_array, NDArray]:
    """Return word counts and 0/1 labels from the given files, or synthetic ones by default."""
    if libsvm_path:
        with exit_on_file_error(libsvm_path):
            counts, labels = load_svmlight_file(libsvm_path)
            if not (np.isfinite(counts.data).all() and np.isfinite(labels).all()):
                raise ValueError("a count or a label is missing (nan) or infinite")
            return counts, encode_binary_labels(labels)
    if triple_paths:
        counts_path, labels_path = triple_paths
        with exit_on_file_error(labels_path):
            labels = encode_binary_labels(np.loadtxt(labels_path, dtype=int))
        with exit_on_file_error(counts_path):
            triples = np.loadtxt(counts_path, dtype=int, ndmin=2)
            return build_count_matrix(triples, len(labels)), labels
    triples, labels = generate_triples()
    return build_count_matrix(triples, len(labels)), labels


def load_images(path: Path | None) -> tuple[NDArray, NDArray]:
    """Return pixels and labels from the CSV file at `path`, or scikit-learn's digits if None."""
    if not path:
        return load_digits(return_X_y=True)
    with exit_on_file_error(path):
        pixels, labels = read_csv(path, target=None)
        if labels.nunique() < 2 or labels.value_counts().min() < MIN_ROWS_PER_DIGIT:
            raise ValueError(
                "the last column must hold two or more labels, "
                f"each in at least {MIN_ROWS_PER_DIGIT} rows"
            )
        return pixels.to_numpy(), labels.to_numpy(dtype=str)


def compute_perfect_auc(p: Array) -> float:
    """Return the expected AUC of a model that predicts each row's true probability `p`.

    It is below 1 because outcomes are still random: a row is positive with weight p, and negative
    with weight 1 − p.
    """
    return roc_auc_score(np.repeat([1, 0], len(p)), np.r_[p, p], sample_weight=np.r_[p, 1 - p])


def classify_text(counts: csr_array, labels: NDArray, output_directory: Path) -> None:
    """Compare logistic regression with naive Bayes on binary word features."""
    print("{} documents, {} words".format(*counts.shape))
    X, X_test, y, y_test = train_test_split(counts > 0, labels, stratify=labels, random_state=0)
    models = {"logistic regression": lk.LogisticRegression(C=1), "naive Bayes": BernoulliNB()}
    scores = {name: model.fit(X, y).predict_proba(X_test)[:, 1] for name, model in models.items()}
    print(f"{'':22}accuracy     AUC  TPR at FPR {REPORTED_FPR}  perfect AUC")
    for name, p in scores.items():
        false_positive_rate, true_positive_rate, _ = roc_curve(y_test, p)
        recall = np.interp(REPORTED_FPR, false_positive_rate, true_positive_rate)
        print(
            f"  {name:<20}{accuracy_score(y_test, p >= 0.5):8.4f}{roc_auc_score(y_test, p):8.4f}"
            f"{recall:16.4f}{compute_perfect_auc(p):13.4f}"
        )
    print("The perfect AUC is what a model would get if its probabilities were the true ones.")

    print("\nA perfect predictor of log-normal click rates with a median of 1%")
    sigmas = np.linspace(0, 1.5, 7)
    normal_draws = np.random.default_rng(0).normal(size=20_000)
    aucs = [
        compute_perfect_auc(np.minimum(0.01 * np.exp(sigma * normal_draws), 1)) for sigma in sigmas
    ]
    for sigma, auc in zip(sigmas, aucs, strict=True):
        print(f"  sigma {sigma:.2f}: AUC {auc:.3f}")

    figure, (roc_axes, click_axes) = plt.subplots(1, 2, figsize=(11, 4.5))
    plot_roc(roc_axes, y_test, scores, "Test documents")
    roc_axes.axvline(REPORTED_FPR, color="grey", linestyle="--")
    click_axes.plot(sigmas, aucs, "o-")
    click_axes.set(
        xlabel="σ of the log click rate", ylabel="AUC", title="A perfect click predictor"
    )
    save_figure(figure, output_directory, "text")


def classify_digits(pixels: NDArray, labels: NDArray, output_directory: Path) -> None:
    """Tune each model on a validation split, then report its accuracy on the test split."""
    print("\n{} digits, {} pixels".format(*pixels.shape))
    X, X_test, y, y_test = train_test_split(
        pixels / pixels.max(), labels, test_size=0.2, stratify=labels, random_state=0
    )
    X_fit, X_valid, y_fit, y_valid = train_test_split(X, y, stratify=y, random_state=0)
    candidates = {
        "multinomial regression": ("C", lk.LogisticRegression(), (0.1, 1, 10)),
        "random forest": ("max_depth", RandomForestClassifier(60, random_state=0), (4, 8, 16)),
    }
    figure, panels = plt.subplots(1, 2, figsize=(12, 6))
    for panel, (name, (parameter, model, values)) in zip(panels, candidates.items(), strict=True):
        accuracy = {}
        for value in values:
            model.set_params(**{parameter: value}).fit(X_fit, y_fit)
            accuracy[value] = model.score(X_valid, y_valid)
            print(f"  {name}, {parameter} = {value}: validation accuracy {accuracy[value]:.3f}")
        best_value = max(accuracy, key=accuracy.__getitem__)
        predicted = model.set_params(**{parameter: best_value}).fit(X, y).predict(X_test)
        test_accuracy = accuracy_score(y_test, predicted)
        title = f"{name}, {parameter} = {best_value}: test accuracy {test_accuracy:.3f}"
        print(f"  {title}")
        ConfusionMatrixDisplay.from_predictions(
            y_test, predicted, ax=panel, cmap="Blues", colorbar=False
        )
        panel.set_title(title)
    save_figure(figure, output_directory, "digits")


def main() -> None:
    parser = create_parser(__doc__)
    text_options = parser.add_mutually_exclusive_group()
    text_options.add_argument("--libsvm", type=Path, metavar="FILE", help="labels and word counts")
    text_options.add_argument(
        "--triples",
        type=Path,
        nargs=2,
        metavar=("COUNTS", "LABELS"),
        help="lines of 'document word count', documents from 1; and one label for each document",
    )
    parser.add_argument(
        "--digits", type=Path, metavar="FILE", help="a CSV with no header: pixels, then the label"
    )
    arguments = parser.parse_args()
    documents = load_text(arguments.libsvm, arguments.triples)
    images = load_images(arguments.digits)
    classify_text(*documents, arguments.plots)
    classify_digits(*images, arguments.plots)


if __name__ == "__main__":
    main()
