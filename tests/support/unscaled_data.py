"""Columns with the scales and offsets that real data has."""

import numpy as np
import pytest

ROW_COUNT = 5000


def generate_timestamps(mean_duration=200, row_count=ROW_COUNT):
    """Return start and end times in Unix seconds, and labels that depend on their difference."""
    rng = np.random.default_rng(0)
    start = np.round(1.7e9 + rng.uniform(0, 3e7, row_count))
    relative_duration = rng.exponential(1, row_count)
    y = 1.5 * (relative_duration - 1) + rng.logistic(size=row_count) > 0
    return np.column_stack([start, start + np.round(mean_duration * relative_duration)]), y


def generate_amounts():
    """Return large gross and net amounts, and labels that depend on the small fee between them."""
    rng = np.random.default_rng(0)
    gross = 1e6 * rng.lognormal(size=ROW_COUNT)
    fee = 3 * rng.exponential(1, ROW_COUNT)
    y = (fee - 3) / 2 + rng.logistic(size=ROW_COUNT) > 0
    return np.column_stack([gross, gross - fee]), y


def generate_years():
    """Return the first three powers of a calendar year, and labels from a cubic in it."""
    rng = np.random.default_rng(0)
    year = rng.integers(1990, 2024, ROW_COUNT).astype(float)
    decades = (year - 2006) / 10
    y = decades**3 - 2 * decades + rng.logistic(size=ROW_COUNT) > 0
    return year[:, None] ** [1, 2, 3], y


def generate_serial_numbers():
    """Return consecutive 13-digit numbers with a column of ones, and labels with a linear trend."""
    rng = np.random.default_rng(0)
    index = np.arange(ROW_COUNT, dtype=float)
    y = index / (ROW_COUNT / 2) - 1 + rng.logistic(size=ROW_COUNT) > 0
    return np.column_stack([1e12 + index, np.ones(ROW_COUNT)]), y


def to_dask_array(X):
    return pytest.importorskip("dask.array").from_array(X, (1500, -1))
