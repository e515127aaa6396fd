"""The position of each coefficient and intercept in a flat vector of parameters."""

from typing import Any

import numpy as np

from ..backends.contract import Array
from .family import Family
from .linear import LinearModel


class ParameterLayout:
    """For each of the model's outputs, `column_count` coefficients and then any intercept.

    A binary model has one output, and softmax has one for each class. The intercept is that of the
    columns less `centre`, which keeps columns far from zero well conditioned without changing X.
    """

    def __init__(
        self, family: Family, column_count: int, fit_intercept: bool, centre: Array | None = None
    ) -> None:
        self.family = family
        self.column_count = column_count
        self.fit_intercept = fit_intercept
        self.centre = centre if fit_intercept else None
        self.output_count = family.output_count
        self.output_size = column_count + fit_intercept
        self.size = self.output_count * self.output_size

    def __reduce__(self) -> tuple[Any, ...]:
        return ParameterLayout, (self.family, self.column_count, self.fit_intercept, self.centre)

    def as_table(self, theta: Array) -> Array:
        """Return a view of `theta` with one row for each output."""
        return theta.reshape(self.output_count, self.output_size)

    def get_coef(self, theta: Array) -> Array:
        """Return a view of that table without the intercepts."""
        return self.as_table(theta)[:, : self.column_count]

    def to_model(self, theta: Array) -> LinearModel:
        """Return the model of the uncentred X. Its coefficients are a view of `theta`."""
        table = self.as_table(theta) if self.family.shape else theta
        if not self.fit_intercept:
            return LinearModel(self.family, table, None)
        coef = table[..., :-1]
        intercept = table[:, -1] if self.family.shape else table.item(-1)
        if self.centre is not None:
            intercept = intercept - (coef * self.centre).sum(axis=-1)
        return LinearModel(self.family, coef, intercept)

    def to_stacked_model(self, thetas: Array) -> LinearModel:
        """Return one model that holds all the rows of `thetas`, for a single pass over X."""
        table = thetas.reshape(len(thetas) * self.output_count, self.output_size)
        intercept = table[:, -1] if self.fit_intercept else None
        if self.centre is not None:
            intercept = table[:, -1] - (table[:, :-1] * self.centre).sum(axis=-1)
        return LinearModel(self.family, table[:, : self.column_count], intercept, len(thetas))

    def from_coefficients(
        self, coef: Array | float, intercept: Array | float | list[float]
    ) -> Array:
        """Invert `to_model`."""
        theta = np.zeros(self.size)
        self.get_coef(theta)[:] = coef
        if self.fit_intercept:
            self.as_table(theta)[:, -1] = intercept
        if self.centre is not None:
            self.as_table(theta)[:, -1] += (coef * self.centre).sum(axis=-1)
        return theta

    def flatten_gradient(self, gradient: Array) -> Array:
        """Convert a backend's gradient, or a stack of them, to that in `theta`, in place."""
        if self.centre is not None:
            gradient[..., :-1] -= self.centre * gradient[..., -1:]
        return gradient.reshape(*gradient.shape[:-2], -1) if self.family.shape else gradient

    def select_columns(self, columns: Array) -> ParameterLayout:
        centre = None if self.centre is None else self.centre[columns]
        return ParameterLayout(self.family, len(columns), self.fit_intercept, centre)

    def get_indices(self, columns: Array) -> Array:
        """Return the index here of each parameter of `select_columns(columns)`."""
        if self.fit_intercept:
            columns = np.append(columns, self.column_count)
        return (np.arange(0, self.size, self.output_size)[:, None] + columns).reshape(-1)
