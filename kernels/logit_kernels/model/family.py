"""The binary and softmax families, which hold all the code above the backends that differs."""

import math
from collections.abc import Callable
from itertools import combinations

import numpy as np

from ..backends.contract import CURVATURE, PROBABILITY, ROW_LOSS, Array, Backend
from ..data import checks
from ..data.dataset import Dataset

# This maps a factor for each row to Xᵀ diag(factors) X.
Sandwich = Callable[[Array], Array]

# 1 − p is at least this in a softmax curvature, because it rounds to 0 for a saturated class.
MIN_COMPLEMENT = 1e-16


class Family:
    """The valid labels, link, curvature and predictions of a model. `z` denotes its scores."""

    n_classes: int
    output_count: int  # Each row has this many scores.
    shape: tuple[int, ...]  # This is the shape of one row's scores.
    is_softmax: bool
    # If no score moves by more than t, the curvature keeps at least the fraction exp(−decay t).
    curvature_decay: int

    def validate_dataset(self, data: Dataset) -> None:
        """Raise if an index, label or weight is out of range."""
        # The caller can change the sparse indices between calls, so they are always checked.
        data.X.check_structure()
        if data.y is not None and not data.is_checked:
            self._check_labels(data.y)
        if data.weights is not None and not data.is_checked:
            checks.check_weights(data.weights)

    def _check_labels(self, y: Array) -> None:
        raise NotImplementedError

    @property
    def sandwich_count(self) -> int:
        """The number of products XᵀDX in a Hessian: one for each pair of classes."""
        return self.n_classes * (self.n_classes - 1) // 2

    def apply_link(
        self, backend: Backend, quantity: int, z: Array, **arrays: Array | None
    ) -> Array:
        """Return each row's `quantity` at the scores `z`. `arrays` go to `Backend.apply_link`."""
        return backend.apply_link(quantity, self.is_softmax, z, **arrays).values

    def to_class_scores(self, z: Array) -> Array:
        """Return scores with a column for each class, whose softmax is the probabilities."""
        return z

    def from_class_scores(self, class_scores: Array) -> Array:
        """Invert `to_class_scores`."""
        return class_scores

    def compute_null_intercept(self, class_weights: list[float]) -> float | list[float]:
        """Return the intercept of the best model without features."""
        raise NotImplementedError

    def compute_curvatures(self, backend: Backend, z: Array, weights: Array | None) -> Array:
        """Return the weighted loss's second derivative in each of a row's scores."""
        raise NotImplementedError

    def compute_hessian(
        self, backend: Backend, z: Array, weights: Array | None, sandwich: Sandwich
    ) -> Array:
        """Return the Hessian of the weighted loss, from `sandwich_count` calls of `sandwich`."""
        raise NotImplementedError

    def subtract_largest_score(self, z: Array, change: Array) -> tuple[Array, Array]:
        """Return `z` and `change` relative to each row's likeliest class, or as given if binary."""
        return z, change

    def compute_label_margins(self, scores: Array, y: Array) -> Array:
        """Return the score of each row's label less that of every class, with a column for each."""
        raise NotImplementedError

    def remove_shift(self, table: Array) -> None:
        """Subtract the mean over the classes from `table` in place, if this is softmax."""

    def predict_classes(self, z: Array) -> Array:
        """Return the index of each row's likeliest class."""
        raise NotImplementedError

    def compute_probabilities(self, backend: Backend, z: Array) -> Array:
        """Return the probabilities, with a column for each class. This may overwrite `z`."""
        raise NotImplementedError

    def compute_log_probabilities(self, backend: Backend, z: Array) -> Array:
        """Return the log-probabilities, with a column for each class. This may overwrite `z`.

        Each is minus the loss that the row would have with that label, which cannot underflow.
        """
        raise NotImplementedError


class Binary(Family):
    def __init__(self) -> None:
        self.n_classes = 2
        self.output_count = 1
        self.shape = ()
        self.is_softmax = False
        self.curvature_decay = 1

    def _check_labels(self, y: Array) -> None:
        checks.check_binary_labels(y)

    def to_class_scores(self, z: Array) -> Array:
        return np.column_stack([np.zeros(len(z)), z])

    def from_class_scores(self, class_scores: Array) -> Array:
        return class_scores[:, 1] - class_scores[:, 0]

    def compute_null_intercept(self, class_weights: list[float]) -> float:
        return math.log(class_weights[1]) - math.log(class_weights[0])

    def compute_curvatures(self, backend: Backend, z: Array, weights: Array | None) -> Array:
        return backend.apply_link(CURVATURE, False, z, weights=weights).values

    def compute_hessian(
        self, backend: Backend, z: Array, weights: Array | None, sandwich: Sandwich
    ) -> Array:
        return sandwich(self.compute_curvatures(backend, z, weights))

    def compute_label_margins(self, scores: Array, y: Array) -> Array:
        margins = np.empty((len(scores), 2))
        np.multiply(scores, y, out=margins[:, 0])
        np.subtract(margins[:, 0], scores, out=margins[:, 1])
        return margins

    def predict_classes(self, z: Array) -> Array:
        return (z > 0).view(np.uint8)

    @staticmethod
    def _compute_class_log_odds(z: Array) -> Array:
        """Return the columns −z and z, so that class 0 avoids the cancellation in 1 − p."""
        log_odds = np.empty((len(z), 2))
        log_odds[:, 1] = z
        np.negative(z, log_odds[:, 0])
        return log_odds

    def compute_probabilities(self, backend: Backend, z: Array) -> Array:
        values = self._compute_class_log_odds(z)
        flat = values.ravel()
        backend.sigmoid(flat, flat)
        return values

    def compute_log_probabilities(self, backend: Backend, z: Array) -> Array:
        flat = self._compute_class_log_odds(z).ravel()
        losses = backend.apply_link(
            ROW_LOSS, False, flat, y=np.broadcast_to(True, flat.shape)
        ).values
        return np.negative(losses, out=losses).reshape(-1, 2)


class Softmax(Family):
    def __init__(self, n_classes: int) -> None:
        self.n_classes = n_classes
        self.output_count = n_classes
        self.shape = (n_classes,)
        self.is_softmax = True
        self.curvature_decay = 2

    def _check_labels(self, y: Array) -> None:
        checks.check_class_indices(y, self.n_classes)

    def compute_null_intercept(self, class_weights: list[float]) -> list[float]:
        return list(map(math.log, class_weights))

    def compute_curvatures(self, backend: Backend, z: Array, weights: Array | None) -> Array:
        p = backend.apply_link(PROBABILITY, True, z).values
        p *= np.maximum(1 - p, MIN_COMPLEMENT)
        return p if weights is None else p * weights[:, None]

    def compute_hessian(
        self, backend: Backend, z: Array, weights: Array | None, sandwich: Sandwich
    ) -> Array:
        p = backend.apply_link(PROBABILITY, True, z).values.T
        class_count = self.n_classes
        hessian = None
        weighted = p if weights is None else p * weights
        # p_a (1 − p_a) is the sum of p_a p_b over b ≠ a, so a diagonal block needs no product.
        for a, b in combinations(range(class_count), 2):
            block = sandwich(weighted[a] * p[b])
            if hessian is None:
                hessian = np.zeros((class_count, len(block), class_count, len(block)))
            # Adding through views avoids the copy that an augmented subscript assignment makes.
            first, second = hessian[a, :, a], hessian[b, :, b]
            first += block
            second += block
            hessian[a, :, b] = hessian[b, :, a] = -block
        size = class_count * len(block)
        return hessian.reshape(size, size)  # type: ignore[union-attr]

    def subtract_largest_score(self, z: Array, change: Array) -> tuple[Array, Array]:
        likeliest = z.argmax(axis=1)[:, None]
        z = z - np.take_along_axis(z, likeliest, axis=1)
        return z, change - np.take_along_axis(change, likeliest, axis=1)

    def compute_label_margins(self, scores: Array, y: Array) -> Array:
        return np.take_along_axis(scores, y.astype(np.intp)[:, None], axis=1) - scores

    def remove_shift(self, table: Array) -> None:
        table -= table.mean(axis=0)

    def predict_classes(self, z: Array) -> Array:
        return z.argmax(axis=1)

    def compute_probabilities(self, backend: Backend, z: Array) -> Array:
        return backend.apply_link(
            PROBABILITY, True, z, out=z if z.flags.c_contiguous else None
        ).values

    def compute_log_probabilities(self, backend: Backend, z: Array) -> Array:
        likeliest = z.argmax(axis=1)
        losses = backend.apply_link(ROW_LOSS, True, z, y=likeliest).values
        z -= np.take_along_axis(z, likeliest[:, None], axis=1)
        z -= losses[:, None]
        return z


BINARY = Binary()


def get_family(n_classes: object) -> Family:
    """Validate the `n_classes` argument of `Objective`, and return its family."""
    if n_classes is None:
        return BINARY
    if not isinstance(n_classes, (int, np.integer)) or n_classes < 2:
        raise ValueError(f"n_classes must be None or an integer from 2 up, not {n_classes!r}.")
    return Softmax(int(n_classes))
