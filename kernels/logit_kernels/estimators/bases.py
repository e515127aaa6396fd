"""scikit-learn's base classes. bases.pyi types them, so that a checker knows every attribute."""

from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.callback import CallbackSupportMixin

__all__ = ["BaseEstimator", "CallbackSupportMixin", "ClassifierMixin"]
