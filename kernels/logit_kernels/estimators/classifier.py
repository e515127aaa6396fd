"""The base class of both estimators: fitted attributes, predictions and export."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse
from numpy.typing import ArrayLike
from sklearn import get_config
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from .. import _migrations
from .._fastpath import try_linear_predictor
from .._packed import Packed
from ..backends.contract import Array
from ..data import arrays, checks, conversion, frames
from ..data.arrays import MatrixLike
from ..data.categories import Encoding
from ..data.coefficient_labels import check_column_order
from ..data.dataset import Dataset
from ..data.design import Design
from ..model.family import BINARY, Family, Softmax
from ..model.linear import LinearModel, as_model
from . import export, features, predictions, records, sklearn_internals
from .bases import BaseEstimator, ClassifierMixin
from .fit_inputs import FitInputs
from .labels import as_label_vector
from .parameters import check_value
from .records import Records

# Each model maps to its columns, its `handle_unknown` and their scorer. The cache is outside the
# model, because a prediction must not change its attributes or its pickle.
RECORD_SCORERS: WeakKeyDictionary[Any, tuple[Any, str, records.RecordScorer]] = WeakKeyDictionary()


def _get_family(scores: Array) -> Family:
    return BINARY if scores.ndim == 1 else Softmax(scores.shape[1])


class LinearClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that predicts from `coef_` and `intercept_`. Subclasses implement `fit`."""

    intercept_: Array
    classes_: Array
    n_features_in_: int
    feature_names_in_: Array
    fit_intercept: bool
    class_weight: Any
    penalty_factor: Any
    bounds: Any
    handle_unknown: Any

    # These are the private fitted attributes, whose names are stored in pickles. The defaults serve
    # a model whose coef_ was assigned by hand, or that an earlier release pickled.
    # The names and levels of X's columns, if any of them is a category.
    _encoding: Encoding | None = None
    # X's column labels as strings. Unlike feature_names_in_, it also records integer labels.
    _column_labels: list[str] | None = None
    # The levels that have no coefficient, as `features.align_coefficients` takes them.
    _unknown_levels: tuple[int, ...] = ()
    # The levels that the fit's dtypes listed, and its rows lacked.
    _unused_levels: tuple[int, ...] = ()
    # If False, a categorical column of integers is read as numbers, as in release 0.1.0.
    _reads_levels = False
    _has_offset = False
    # The total weight of each class, by which `summary` recognises the data of the fit.
    _class_weights: tuple[float, ...] | None = None
    # The offset for predictions that a scikit-learn scorer makes, since it cannot pass one.
    _default_offset: ArrayLike | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {_migrations.FORMAT_KEY: _migrations.ESTIMATOR_FORMAT}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @property
    def coef_(self) -> Any:
        """The coefficients, with a column for each level of a category.

        scikit-learn's feature selectors instead get each category's Euclidean norm over its
        levels, so that they keep or drop the category whole.
        """
        if "coef_" not in self.__dict__:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute 'coef_'")
        if self._encoding is not None and sklearn_internals.is_read_by_feature_selector():
            return features.compute_column_norms(self._get_dense_coef(), self._encoding)
        return self.__dict__["coef_"]

    @coef_.setter
    def coef_(self, coef: Any) -> None:
        self.__dict__["coef_"] = coef

    @coef_.deleter
    def coef_(self) -> None:
        del self.__dict__["coef_"]

    @property
    def coef_names_(self) -> Array:
        """The name of each column of coef_. A level is named "column_level"."""
        names = getattr(self, "feature_names_in_", None)
        return np.array(
            features.make_coef_names(self._encoding, names, self.coef_.shape[1]), object
        )

    def _match_names(self, X: Any, reset: bool) -> None:
        """Store X's column labels if `reset`, or else check them against the stored ones."""
        if reset:
            self._column_labels = features.get_unexpanded_labels(X)
        if type(X) is np.ndarray and "feature_names_in_" not in self.__dict__:
            return
        self._match_string_names(X, reset)
        if not reset and self._column_labels is not None:  # scikit-learn ignores integer labels.
            check_column_order(features.get_unexpanded_labels(X), self._column_labels)

    def _match_string_names(self, X: Any, reset: bool) -> None:
        """Store or check feature_names_in_. scikit-learn's slow check runs only where needed."""
        fitted_names = None if reset else self.__dict__.get("feature_names_in_")
        if isinstance(X, Packed) and X._encoding is not None:
            names = [name for name, _ in X._encoding]
            if reset and all(isinstance(name, str) for name in names):
                self.feature_names_in_ = np.array(names, object)
            elif reset:
                self.__dict__.pop("feature_names_in_", None)
            elif fitted_names is not None and fitted_names.tolist() != names:
                raise ValueError(f"X must have the columns {fitted_names.tolist()}, not {names}.")
            return
        if frames.is_frame(X):
            names = frames.get_column_names(X)
            if fitted_names is not None and fitted_names.tolist() == names:
                return
            X = frames.get_schema_frame(frames.unwrap_narwhals(X))
            if hasattr(type(X), "num_rows"):  # scikit-learn finds no names in an Arrow RecordBatch.
                X = sys.modules["pyarrow"].table(X)
        elif "feature_names_in_" not in self.__dict__:
            return
        validate_data(self, X, reset=reset, skip_check_array=True, ensure_2d=False)

    def _store_solution(self, inputs: FitInputs, coef: Array, intercept: Array) -> None:
        # This comes first because it can raise, and a failed fit must leave the model unchanged.
        self._match_names(inputs.X, reset=True)
        self.classes_ = inputs.classes
        self.coef_ = coef
        self.intercept_ = intercept
        self._encoding = inputs.encoding if features.has_levels(inputs.encoding) else None
        self.n_features_in_ = len(self._encoding) if self._encoding else coef.shape[1]
        self._unknown_levels = tuple(inputs.unknown_levels)
        self._unused_levels = tuple(inputs.unused_levels)
        self._reads_levels = True
        self._has_offset = inputs.data.dataset.offset is not None
        self._class_weights = tuple(inputs.full_data.class_weights.tolist())

    def _get_dense_coef(self) -> Array:
        coef = self.__dict__["coef_"]
        if type(coef) is not np.ndarray and scipy.sparse.issparse(coef):
            coef = coef.toarray()
        return np.asarray(coef, np.float64)

    def _get_unknown_levels(self) -> tuple[int, ...]:
        """Return the levels on which a prediction raises, under `handle_unknown`."""
        check_value("handle_unknown", self.handle_unknown, type(self).__name__)
        if self.handle_unknown == "ignore" or self._encoding is None:
            return self._unknown_levels
        new_levels = map(features.encode_new_level, range(len(self._encoding)))
        return (*self._unknown_levels, *self._unused_levels, *new_levels)

    def _get_record_scorer(self) -> records.RecordScorer | None:
        """Return the scorer for the fit's named columns, or None if it had no names."""
        columns: Any = self._encoding or self.__dict__.get("feature_names_in_")
        if columns is None:
            return None
        cached = RECORD_SCORERS.get(self)
        if cached is not None and cached[0] is columns and cached[1] == self.handle_unknown:
            return cached[2]
        encoding = self._encoding or [(name, None) for name in columns]
        scorer = records.RecordScorer(encoding, self._get_unknown_levels())
        RECORD_SCORERS[self] = columns, self.handle_unknown, scorer
        return scorer

    def _align_coef(
        self, X: Design, encoding: Encoding | None, unknown_levels: tuple[int, ...]
    ) -> Array:
        """Return the dense coefficients for the columns of X, whose levels are in `encoding`."""
        coef = self._get_dense_coef()
        if encoding is None or (self._encoding is None and not features.has_levels(encoding)):
            return coef
        fitted_encoding = self._encoding or [(name, None) for name in self.coef_names_]
        return features.align_coefficients(coef, X, encoding, fitted_encoding, unknown_levels)

    def _require_frame(self, X: Any) -> None:
        """Reject an array of the unexpanded columns, such as a feature selector returns."""
        is_unexpanded = isinstance(X, np.ndarray) and X.shape[1:] == (self.n_features_in_,)
        if is_unexpanded and self.n_features_in_ != self.coef_.shape[1]:
            raise ValueError(
                "This model was fitted to a frame with categories, but X is an array. Pass a "
                "frame. After a feature selector, call its set_output(transform='pandas')."
            )

    def _resolve_offset(self, offset: ArrayLike | None) -> ArrayLike | None:
        """Return a prediction's offset. Raise if the model is not fitted, or lacks a needed one."""
        if "coef_" not in self.__dict__:
            check_is_fitted(self, "coef_")
        offset = self._default_offset if offset is None else offset
        if offset is None and self._has_offset:
            raise ValueError("This model was fitted with an offset, so it needs one. Pass offset=.")
        return offset

    def _prepare_prediction(
        self, X: Any, offset: ArrayLike | None
    ) -> tuple[Dataset, LinearModel, Encoding | None]:
        """Validate X and `offset`, and return their dataset, its model and its encoding."""
        offset = self._resolve_offset(offset)
        if self._encoding is not None:
            self._require_frame(X)
        self._match_names(X, reset=False)
        if not self._reads_levels and type(X) is not np.ndarray:
            X = features.with_categories_as_numbers(X)
        design, encoding = features.read_design(X, self._encoding)
        coef = self._align_coef(design, encoding, self._get_unknown_levels())
        data = conversion.as_unlabelled_dataset(design)
        if design.shape[1] != coef.shape[1]:
            expected_count = len(self._encoding) if self._encoding else coef.shape[1]
            frame_hint = "" if self._encoding is None else ", in a frame with its categories"
            raise ValueError(
                f"X has {design.shape[1]} features, but {type(self).__name__} is expecting "
                f"{expected_count} features as input{frame_hint}."
            )
        model = as_model(coef, self.intercept_, data.X)
        if offset is not None:
            data = conversion.with_offset(data, offset, model.family.shape)
        return data, model, encoding

    def _predict_blocks(
        self,
        predict_block: Callable[..., Array],
        X: MatrixLike | Records,
        offset: ArrayLike | None,
        *arguments: object,
    ) -> Array:
        if offset is not None:
            X, _, _, offset = conversion.pair_rows(X, None, None, offset)
        data, model, encoding = self._prepare_prediction(X, offset)
        try:
            return data.concatenate_blocks(predict_block, model, *arguments)
        except checks.NonFiniteError as error:
            raise features.with_column_name(error, X, encoding) from None

    def _try_scores(self, X: object, offset: ArrayLike | None) -> Array | None:
        """Return the linear scores of an X that needs no design, or None for any other X."""
        if type(X) is np.ndarray:
            return self._try_binary_scores(X, offset)
        if (record_list := records.as_record_list(X)) is not None:
            return self._score_records(record_list, offset)
        if not frames.is_frame(X) or self._resolve_offset(offset) is not None:
            return None
        scorer = self._get_record_scorer()
        if scorer is None:
            return None
        return scorer.try_score_frame(X, self._get_dense_coef(), self.intercept_)

    def _score_records(self, record_list: Sequence[Any], offset: ArrayLike | None) -> Array:
        offset = self._resolve_offset(offset)
        scorer = self._get_record_scorer()
        if scorer is None:
            raise ValueError(
                "X holds records, but the fit's columns had no names to match their keys to. Fit "
                "to a frame whose columns are named by strings."
            )
        scores = scorer.score_records(record_list, self._get_dense_coef(), self.intercept_)
        if offset is not None:
            offsets = checks.as_offsets(offset, len(scores), scores.shape[1:])
            checks.require_finite_offset(offsets)
            scores += offsets
        return scores

    def _try_binary_scores(self, X: object, offset: object) -> Array | None:
        """Return the fast path's linear scores, or None if it does not support this call."""
        state = self.__dict__
        if offset is not None or "feature_names_in_" in state:
            return None
        if self._has_offset or self._default_offset is not None or self._encoding is not None:
            return None
        if len(state.get("classes_", ())) != 2:
            return None
        scores = try_linear_predictor(X, state.get("coef_"), state.get("intercept_"))
        return scores if scores is not None and scores.ndim == 1 else None

    def decision_function(self, X: MatrixLike | Records, offset: ArrayLike | None = None) -> Array:
        """Compute the linear scores.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Packed, Dask collection, records} of shape (n, d)
            The rows, with the columns of the fit. A record is a dict from those columns' names to
            one row's values, and `X` may be one record or a list of them.
        offset : array-like of shape (n,) or (n, n_classes), default=None
            Added to the linear scores. A model that was fitted with an offset needs one.

        Returns
        -------
        ndarray of shape (n,) or (n, n_classes)
            For two classes, the log-odds of `classes_[1]`. Otherwise, the score of each class.
            It is a Dask array if `X` is lazy.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If the columns differ from the fit's, a value is not finite, a needed offset is missing,
            or a level that the fit did not see is unpenalised, or `handle_unknown` is "error".

        Examples
        --------
        >>> from logit_kernels import LogisticRegression
        >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
        >>> y = ["no", "no", "no", "yes", "no", "yes", "yes", "yes"]
        >>> model = LogisticRegression(penalty=None).fit(X, y)
        >>> model.decision_function([[0], [1]]).round(3)
        array([-1.099,  1.099])
        """
        scores = self._try_scores(X, offset)
        if scores is not None:
            return scores
        return self._predict_blocks(predictions.compute_scores, X, offset)

    def predict(self, X: MatrixLike | Records, offset: ArrayLike | None = None) -> Array:
        """Predict the most probable class of each row.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Packed, Dask collection, records} of shape (n, d)
            The rows, with the columns of the fit. A record is a dict from those columns' names to
            one row's values, and `X` may be one record or a list of them.
        offset : array-like of shape (n,) or (n, n_classes), default=None
            Added to the linear scores. A model that was fitted with an offset needs one.

        Returns
        -------
        ndarray of shape (n,)
            The labels, from `classes_`. It is a Dask array if `X` is lazy.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If the columns differ from the fit's, a value is not finite, a needed offset is missing,
            or a level that the fit did not see is unpenalised, or `handle_unknown` is "error".

        Examples
        --------
        >>> from logit_kernels import LogisticRegression
        >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
        >>> y = ["no", "no", "no", "yes", "no", "yes", "yes", "yes"]
        >>> model = LogisticRegression(penalty=None).fit(X, y)
        >>> model.predict([[0], [1]]).tolist()
        ['no', 'yes']
        """
        scores = self._try_scores(X, offset)
        if scores is not None:
            return self.classes_.take(_get_family(scores).predict_classes(scores))
        return self._predict_blocks(
            predictions.predict_labels, X, offset, getattr(self, "classes_", None)
        )

    def predict_proba(self, X: MatrixLike | Records, offset: ArrayLike | None = None) -> Array:
        """Compute the probability of each class, accurately in both tails.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Packed, Dask collection, records} of shape (n, d)
            The rows, with the columns of the fit. A record is a dict from those columns' names to
            one row's values, and `X` may be one record or a list of them.
        offset : array-like of shape (n,) or (n, n_classes), default=None
            Added to the linear scores. A model that was fitted with an offset needs one.

        Returns
        -------
        ndarray of shape (n, n_classes)
            The float64 probabilities, in the order of `classes_`.
            It is a Dask array if `X` is lazy.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If the columns differ from the fit's, a value is not finite, a needed offset is missing,
            or a level that the fit did not see is unpenalised, or `handle_unknown` is "error".

        Examples
        --------
        >>> from logit_kernels import LogisticRegression
        >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
        >>> y = ["no", "no", "no", "yes", "no", "yes", "yes", "yes"]
        >>> model = LogisticRegression(penalty=None).fit(X, y)
        >>> model.predict_proba([[1]]).round(3)
        array([[0.25, 0.75]])
        """
        scores = self._try_scores(X, offset)
        if scores is not None:
            return _get_family(scores).compute_probabilities(predictions.BACKEND, scores)
        return self._predict_blocks(predictions.compute_probabilities, X, offset)

    def predict_log_proba(self, X: MatrixLike | Records, offset: ArrayLike | None = None) -> Array:
        """Compute the logarithm of each class's probability.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Packed, Dask collection, records} of shape (n, d)
            The rows, with the columns of the fit. A record is a dict from those columns' names to
            one row's values, and `X` may be one record or a list of them.
        offset : array-like of shape (n,) or (n, n_classes), default=None
            Added to the linear scores. A model that was fitted with an offset needs one.

        Returns
        -------
        ndarray of shape (n, n_classes)
            The logarithms, in the order of `classes_`. They stay finite where the probabilities
            underflow. It is a Dask array if `X` is lazy.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If the columns differ from the fit's, a value is not finite, a needed offset is missing,
            or a level that the fit did not see is unpenalised, or `handle_unknown` is "error".

        Examples
        --------
        >>> from logit_kernels import LogisticRegression
        >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
        >>> y = ["no", "no", "no", "yes", "no", "yes", "yes", "yes"]
        >>> model = LogisticRegression(penalty=None).fit(X, y)
        >>> model.predict_log_proba([[1]]).round(3)
        array([[-1.386, -0.288]])
        """
        scores = self._try_scores(X, offset)
        if scores is not None:
            return _get_family(scores).compute_log_probabilities(predictions.BACKEND, scores)
        return self._predict_blocks(predictions.compute_log_probabilities, X, offset)

    def score(
        self,
        X: MatrixLike | Records,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> float:
        """Compute the accuracy of the predictions.

        Parameters
        ----------
        X : {array-like, sparse matrix, frame, Packed, Dask collection, records} of shape (n, d)
            The rows, with the columns of the fit. A record is a dict from those columns' names to
            one row's values, and `X` may be one record or a list of them.
        y : array-like of shape (n,)
            The true labels.
        sample_weight : array-like of shape (n,), default=None
            The non-negative weight of each row. None gives each row a weight of 1.
        offset : array-like of shape (n,) or (n, n_classes), default=None
            Added to the linear scores. A model that was fitted with an offset needs one.

        Returns
        -------
        float
            The weighted fraction of the rows whose label is predicted correctly.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If `predict` rejects `X` or `offset`, a label is missing, or a weight is invalid.

        Examples
        --------
        >>> from logit_kernels import LogisticRegression
        >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
        >>> y = ["no", "no", "no", "yes", "no", "yes", "yes", "yes"]
        >>> model = LogisticRegression(penalty=None).fit(X, y)
        >>> model.score(X, y)
        0.75
        """
        X, labels, weights, offset = conversion.pair_rows(X, y, sample_weight, offset)
        if arrays.is_lazy(X):
            data, model, _ = self._prepare_prediction(X, offset)
            labelled = conversion.as_labelled_dataset(data.X, as_label_vector(labels), weights)
            data = conversion.with_offset(labelled, data.offset, model.family.shape)
            correct_weight, total_weight = data.sum_blocks(
                predictions.sum_correct_weights, model, self.classes_
            )
            checks.check_total_weight(total_weight, weights is not None, True)
            return float(correct_weight / total_weight)
        labels = labels.compute() if arrays.is_lazy(labels) else labels
        weights = weights.compute() if arrays.is_lazy(weights) else weights
        if weights is not None:
            weights = arrays.as_real_array(weights, "sample_weight")
            weights = weights[:, 0] if weights.shape[1:] == (1,) else weights
            checks.check_weights(np.atleast_1d(weights))
        labels = arrays.as_label_array(labels, "y")
        checks.require_no_nan_labels(labels)
        return accuracy_score(labels, self.predict(X, offset), sample_weight=weights)

    def to_sklearn(self) -> Any:
        """Convert the model to scikit-learn's own classes, for exporters such as skl2onnx.

        Returns
        -------
        sklearn.linear_model.LogisticRegression or sklearn.pipeline.Pipeline
            A fitted model with the same probabilities, whose pickle opens without this library.
            With categories, it is a pipeline that one-hot encodes them, and it needs pandas.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.
        ValueError
            If the fit had an offset, or a category's levels are dates, durations or of mixed types.

        Examples
        --------
        >>> from logit_kernels import LogisticRegression
        >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
        >>> y = ["no", "no", "no", "yes", "no", "yes", "yes", "yes"]
        >>> model = LogisticRegression(penalty=None).fit(X, y)
        >>> model.to_sklearn().predict_proba([[1]]).round(3)
        array([[0.25, 0.75]])
        """
        check_is_fitted(self, "coef_")
        return export.to_sklearn(self)

    @available_if(export.needs_export_for_onnx)
    def onnx_parser(self) -> NoReturn:
        """Raise TypeError, so that skl2onnx does not convert this model wrongly.

        skl2onnx calls `onnx_parser` and `onnx_converter` on any model that has them. A custom
        parser bypasses the first, and `custom_conversion_functions` the second, so both raise.
        """
        raise TypeError("skl2onnx would get this model wrong. Convert model.to_sklearn().")

    onnx_converter = onnx_parser

    def sparsify(self) -> Self:
        """Convert `coef_` to CSR format, in the class that scikit-learn's sparse_interface selects.

        Returns
        -------
        self
            The same estimator. Its predictions do not change.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.

        Examples
        --------
        >>> from logit_kernels import LogisticRegression
        >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
        >>> y = ["no", "no", "no", "yes", "no", "yes", "yes", "yes"]
        >>> model = LogisticRegression(penalty=None).fit(X, y)
        >>> model.sparsify().coef_.format
        'csr'
        """
        check_is_fitted(self, "coef_")
        is_array = get_config()["sparse_interface"] == "sparray"
        self.coef_ = (scipy.sparse.csr_array if is_array else scipy.sparse.csr_matrix)(self.coef_)
        return self

    def densify(self) -> Self:
        """Convert `coef_` to a dense array, which reverses `sparsify`.

        Returns
        -------
        self
            The same estimator. Its predictions do not change.

        Raises
        ------
        NotFittedError
            If the model has not been fitted.

        Examples
        --------
        >>> from logit_kernels import LogisticRegression
        >>> X = [[0], [0], [0], [0], [1], [1], [1], [1]]
        >>> y = ["no", "no", "no", "yes", "no", "yes", "yes", "yes"]
        >>> model = LogisticRegression(penalty=None).fit(X, y)
        >>> model.sparsify().densify().coef_.round(3)
        array([[2.197]])
        """
        check_is_fitted(self, "coef_")
        self.coef_ = self._get_dense_coef()
        return self
