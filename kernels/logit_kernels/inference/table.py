"""Summary, the table of coefficients, and its formatting as text, HTML and a frame."""

import html
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from ..backends.contract import Array

COLUMNS = ("coef", "std_error", "z", "p_value", "ci_low", "ci_high", "odds_ratio")
# A message lists at most this many names, and counts the rest.
MAX_LISTED_NAMES = 10
# A smaller p-value would show as 0.000, so it is printed with an exponent.
MIN_FIXED_POINT_P_VALUE = 1e-3
# A smaller p-value is near the underflow of float64, so only this bound is printed.
MIN_P_VALUE = 1e-300
NOTE_WIDTH = 80


def format_names(names: list[str]) -> str:
    """Return the first names, quoted and separated by commas, and the count of the others."""
    text = ", ".join(map(repr, names[:MAX_LISTED_NAMES]))
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def _format_cell(column: str, value: float) -> str:
    if np.isnan(value):
        return "-"
    if column == "p_value":
        if value >= MIN_FIXED_POINT_P_VALUE:
            return f"{value:.3f}"
        return f"{value:.1e}" if value > MIN_P_VALUE else f"<{MIN_P_VALUE}"
    return f"{value:.2f}" if column == "z" else f"{value:#.4g}".rstrip(".")


def _format_html_row(cell_tag: str, name: str, *cells: str) -> str:
    cell_html = "".join(f"<{cell_tag}>{html.escape(cell)}</{cell_tag}>" for cell in cells)
    return f'<tr><th style="text-align: left">{html.escape(name)}</th>{cell_html}</tr>'


@dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """The result of `LogisticRegression.summary`: a table of coefficients with Wald tests.

    It prints as text, and shows as HTML in a notebook. A value that the data does not determine is
    NaN.

    Parameters
    ----------
    names : ndarray of shape (m,)
        The name of each row, with the intercept first and no reference levels. Under softmax, each
        class but the first has rows named "class: column", relative to the first class.
    coef : ndarray of shape (m,)
        The estimates. That of a separating column is infinite, or NaN if its sign is undetermined.
    std_error : ndarray of shape (m,)
        The standard errors.
    confidence : float
        The level of the confidence intervals.
    log_likelihood : float
        The weighted log-likelihood, without Firth's penalty.
    aic : float
        Akaike's information criterion. It is NaN with sampling weights.
    n_rows : float
        The sum of the frequency weights, or the number of rows with a positive sampling weight.
    aliased : list of str
        The names of the columns that are exactly linearly dependent.
    separating : list of str
        The names of the columns that have no finite estimate.
    title : str
        A line that states the outcome, the method and the kind of errors.
    notes : list of str
        The explanations of undetermined values, which are printed below the table.

    Attributes
    ----------
    z, p_value : ndarray of shape (m,)
        The Wald statistics, and their two-sided p-values.
    ci_low, ci_high : ndarray of shape (m,)
        The limits of the confidence intervals of `coef`.
    odds_ratio : ndarray of shape (m,)
        The exponential of `coef`.

    Examples
    --------
    >>> from logit_kernels import LogisticRegression
    >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
    >>> y = [0, 0, 0, 1, 0, 1, 1, 1]
    >>> summary = LogisticRegression(penalty=None).fit(X, y).summary(X, y)
    >>> summary.odds_ratio.round(2)
    array([0.33, 9.  ])
    """

    __module__ = "logit_kernels"  # Pickles then refer only to the public name.

    names: Array
    coef: Array
    std_error: Array
    confidence: float
    log_likelihood: float
    aic: float
    n_rows: float
    aliased: list[str]
    separating: list[str]
    title: str
    notes: list[str]

    @property
    def z(self) -> Array:
        """The Wald statistics, `coef / std_error`."""
        return self.coef / self.std_error

    @property
    def p_value(self) -> Array:
        """The two-sided p-values of the Wald tests."""
        return 2 * ndtr(-np.abs(self.z))

    @property
    def ci_low(self) -> Array:
        """The lower limits of the confidence intervals of `coef`."""
        return self.coef + ndtri((1 - self.confidence) / 2) * self.std_error

    @property
    def ci_high(self) -> Array:
        """The upper limits of the confidence intervals of `coef`."""
        return self.coef - ndtri((1 - self.confidence) / 2) * self.std_error

    @property
    @np.errstate(over="ignore")
    def odds_ratio(self) -> Array:
        """The exponential of `coef`."""
        return np.exp(self.coef)

    def to_pandas(self) -> Any:
        """Convert the table to a pandas frame.

        Returns
        -------
        pandas.DataFrame of shape (m, 7)
            It is indexed by `names`, and has the columns coef, std_error, z, p_value, ci_low,
            ci_high and odds_ratio.

        Raises
        ------
        ImportError
            If pandas is not installed.

        Examples
        --------
        >>> from logit_kernels import LogisticRegression
        >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
        >>> y = ["no", "no", "no", "yes", "no", "yes", "yes", "yes"]
        >>> model = LogisticRegression(penalty=None).fit(X, y)
        >>> model.summary(X, y).to_pandas()["odds_ratio"].round(2).to_dict()
        {'intercept': 0.33, 'x0': 9.0}
        """
        import pandas

        return pandas.DataFrame({name: getattr(self, name) for name in COLUMNS}, self.names)

    def _format_rows(self) -> list[tuple[str, ...]]:
        """Return the column headings, followed by each row's name and cells."""
        tail = 50 * (1 - self.confidence)  # This percentage lies beyond each limit.
        headings = "coef", "std error", "z", "p", f"{tail:g}%", f"{100 - tail:g}%", "odds ratio"
        cells = ([_format_cell(name, value) for value in getattr(self, name)] for name in COLUMNS)
        return [("", *headings), *zip(self.names, *cells, strict=True)]

    def _format_caption(self) -> list[str]:
        statistics = f"log-likelihood {self.log_likelihood:,.2f}"
        if not np.isnan(self.aic):
            statistics += f", AIC {self.aic:,.2f}"
        return [self.title, f"{self.n_rows:,.12g} rows, {statistics}"]

    def __repr__(self) -> str:
        rows = [(" ".join(name.split()), *cells) for name, *cells in self._format_rows()]
        name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [
            "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)])
            for name, *cells in rows
        ]
        if self.notes:
            lines += ["", *(textwrap.fill(note, NOTE_WIDTH) for note in self.notes)]
        return "\n".join([*self._format_caption(), "", *lines])

    def _repr_html_(self) -> str:
        headings, *rows = self._format_rows()
        caption = "<br>".join(map(html.escape, self._format_caption()))
        head = _format_html_row("th", *headings)
        body = "".join(_format_html_row("td", *row) for row in rows)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        # The classes keep a notebook from reading a name with dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><table><caption>{caption}</caption>'
            f"<thead>{head}</thead><tbody>{body}</tbody></table>{notes}</div>"
        )
