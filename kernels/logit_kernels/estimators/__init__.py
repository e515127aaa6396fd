"""The scikit-learn estimators, and the path of penalties."""

from ..inference.table import Summary
from .cross_validation import LogisticRegressionCV
from .estimator import LogisticRegression
from .path import LogisticPath, logistic_path

__all__ = ["LogisticPath", "LogisticRegression", "LogisticRegressionCV", "Summary", "logistic_path"]
