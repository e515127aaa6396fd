"""to_sklearn, and ONNX through it."""

import inspect
import pickle
import warnings
from decimal import Decimal
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

import logit_kernels as lk

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "town": RNG.choice(["b", "a", "c"], 300),
        "age": RNG.normal(size=300),
        "grade": pd.Categorical(RNG.choice([3, 1, 2], 300), [3, 1, 2, 9]),
    }
)
LABELS = {
    k: np.array(list("xyz"))[(FRAME.age.abs() + 2 * RNG.random(300)).astype(int) % k]
    for k in (2, 3)
}
NUMBERS = pd.get_dummies(FRAME, dtype=float).to_numpy()


def import_skl2onnx():
    """Import skl2onnx. Version 1.20 needs stubs of two classes that scikit-learn 1.10 removed."""
    dropped = ("PassiveAggressiveClassifier", "PassiveAggressiveRegressor")
    with mock.patch.multiple(
        "sklearn.linear_model", create=True, **{name: type(name, (), {}) for name in dropped}
    ):
        import skl2onnx
    return skl2onnx


def predict_with_onnx(model, inputs, **options):
    """Convert `model` to ONNX, and return its probabilities for `inputs`."""
    skl2onnx = import_skl2onnx()
    runtime = pytest.importorskip("onnxruntime")
    from skl2onnx.common.data_types import guess_data_type

    types = [(name, guess_data_type(values)[0][1]) for name, values in inputs.items()]
    graph = skl2onnx.convert_sklearn(model, initial_types=types, **options)
    session = runtime.InferenceSession(
        graph.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return pd.DataFrame(session.run(None, inputs)[1]).to_numpy()


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    "model",
    [
        lk.LogisticRegression(solver="liblinear"),
        lk.LogisticRegression("l1", fit_intercept=False),
        lk.LogisticRegressionCV(Cs=3),
    ],
)
def test_an_export_of_arrays_has_the_same_probabilities(model, class_count):
    expected = model.fit(NUMBERS, LABELS[class_count]).predict_proba(NUMBERS)
    exported = model.sparsify().to_sklearn()
    assert type(exported) is LogisticRegression
    assert b"logit_kernels" not in pickle.dumps(exported)
    assert_allclose(exported.predict_proba(NUMBERS), expected)
    assert_allclose(predict_with_onnx(exported, {"X": NUMBERS.astype("f")}), expected, atol=1e-5)


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("C", [1, np.inf])
def test_an_export_of_categories_has_the_same_probabilities(C, class_count):
    model = lk.LogisticRegression(C=C).fit(FRAME, LABELS[class_count])
    exported = model.to_sklearn()
    expected = model.predict_proba(FRAME)
    assert b"logit_kernels" not in pickle.dumps(exported)
    assert_allclose(exported.predict_proba(FRAME), expected)
    kinds = {"town": object, "age": "f", "grade": "int64"}
    inputs = {name: FRAME[[name]].to_numpy(kind) for name, kind in kinds.items()}
    assert_allclose(predict_with_onnx(exported, inputs), expected, atol=1e-5)
    new = FRAME.assign(town="z")
    if C == 1:
        assert_allclose(exported.predict_proba(new), model.predict_proba(new))
    else:
        with pytest.raises(ValueError, match="unknown categories"):
            exported.predict_proba(new)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME.where(RNG.random(FRAME.shape) < [0.8, 1, 0.8]),
        pl.DataFrame({"town": ["a", None, "b"] * 100, "age": FRAME.age.to_numpy()}),
        FRAME.assign(band=pd.qcut(FRAME.age, 4), flag=(FRAME.age > 1).astype("category")),
        FRAME.set_axis([5, 0, 1], axis=1),
    ],
)
def test_missing_values_and_other_levels(frame):
    model = lk.LogisticRegression().fit(frame, LABELS[2])
    assert_allclose(model.to_sklearn().predict_proba(frame), model.predict_proba(frame))


def test_an_offset_raises_but_exports_as_a_bounded_column():
    offset = FRAME.age.to_numpy() ** 2
    y = LABELS[2]
    model = lk.LogisticRegression().fit(FRAME, y, offset=offset)
    with pytest.raises(ValueError, match="offset"):
        model.to_sklearn()
    frame = FRAME.assign(offset=offset)
    bound = {"offset": 1}
    bounded = lk.LogisticRegression(penalty_factor={"offset": 0}, bounds=(bound, bound))
    exported = bounded.fit(frame, y).to_sklearn()
    assert_allclose(exported.predict_proba(frame), model.predict_proba(FRAME, offset))


def parse_without_hooks(scope, model, inputs, custom_parsers=None):
    """Declare the operator as a user's own parser does, which skips the model's onnx_parser."""
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType

    operator = scope.declare_local_operator("Logit", model)
    operator.inputs = inputs
    operator.outputs.append(scope.declare_local_variable("label", StringTensorType()))
    operator.outputs.append(scope.declare_local_variable("probabilities", FloatTensorType()))
    return list(operator.outputs)


@pytest.fixture(params=["registered", "custom converter", "custom parser"])
def linear_converter_options(request):
    """Register skl2onnx's linear converter, and return options that reach it by each route."""
    skl2onnx = import_skl2onnx()
    from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes
    from skl2onnx.operator_converters.linear_classifier import convert_sklearn_linear_classifier

    skl2onnx.update_registered_converter(
        lk.LogisticRegression,
        "Logit",
        calculate_linear_classifier_output_shapes,
        convert_sklearn_linear_classifier,
        options={"nocl": [True, False], "zipmap": [True, False], "raw_scores": [True, False]},
    )
    converters = {lk.LogisticRegression: convert_sklearn_linear_classifier}
    return {
        "registered": {},
        "custom converter": {"custom_conversion_functions": converters},
        "custom parser": {"custom_parsers": {lk.LogisticRegression: parse_without_hooks}},
    }[request.param]


def test_the_linear_converter_works_for_plain_softmax(linear_converter_options):
    model = lk.LogisticRegression().fit(NUMBERS, LABELS[3])
    actual = predict_with_onnx(model, {"X": NUMBERS.astype("f")}, **linear_converter_options)
    assert_allclose(actual, model.predict_proba(NUMBERS), atol=1e-5)


@pytest.mark.parametrize(
    ("X", "class_count", "offset"),
    [(NUMBERS, 2, None), (NUMBERS, 3, NUMBERS[:, :3]), (FRAME, 3, None)],
    ids=["binary", "offset", "categories"],
)
def test_the_linear_converter_raises_if_it_would_be_wrong(
    linear_converter_options, X, class_count, offset
):
    model = lk.LogisticRegression().fit(X, LABELS[class_count], offset=offset)
    with pytest.raises(TypeError, match="to_sklearn"):
        predict_with_onnx(model, {"X": NUMBERS.astype("f")}, **linear_converter_options)


@pytest.mark.parametrize("class_count", [None, 2, 3])
def test_the_onnx_hooks_allow_introspection(class_count):
    model = lk.LogisticRegression()
    if class_count is not None:
        model.fit(NUMBERS, LABELS[class_count])
    assert not hasattr(model, "multi_class")
    assert ("onnx_converter" in dir(model)) == (class_count == 2)
    assert "fit" in dict(inspect.getmembers(model))
    assert not hasattr(clone(model), "onnx_converter")


WITH_NULLS = FRAME.assign(town=FRAME.town.where(np.arange(300) % 4 > 0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fitted", [FRAME, WITH_NULLS], ids=["complete", "with nulls"])
@pytest.mark.parametrize(
    "new",
    [
        WITH_NULLS.convert_dtypes(),
        WITH_NULLS.astype({"town": "string"}),
        WITH_NULLS.astype({"town": "string"}).astype({"town": "category"}),
        WITH_NULLS.convert_dtypes(dtype_backend="pyarrow"),
        pa.Table.from_pandas(WITH_NULLS.astype({"town": "category"})),
        *(FRAME[:1].assign(town=null) for null in (np.nan, None, pd.NA)),
        *(FRAME[:1].assign(grade=null) for null in (np.nan, None, pd.NA)),
    ],
)
def test_every_null_gets_the_models_probabilities(fitted, new):
    model = lk.LogisticRegression().fit(fitted, LABELS[2])
    exported = pickle.loads(pickle.dumps(model.to_sklearn()))
    assert_allclose(exported.predict_proba(new), model.predict_proba(new))


def test_large_integer_levels_stay_distinct_beside_a_null():
    levels = pd.Categorical.from_codes(np.arange(300) % 3 - 1, [2**60, 2**60 + 1])
    frame = pa.table({"id": pa.array(levels)})
    model = lk.LogisticRegression().fit(frame, LABELS[2])
    assert_allclose(model.to_sklearn().predict_proba(frame), model.predict_proba(frame))


@pytest.mark.parametrize("options", [{"C": 0.02}, {"alpha": 50}], ids=str)
def test_an_exported_model_has_alpha(options):
    exported = lk.LogisticRegression(**options).fit(NUMBERS, LABELS[2]).to_sklearn()
    assert (exported.alpha, exported.solver_) == (50, "lbfgs")
    with warnings.catch_warnings(action="error"):
        refitted = clone(exported).set_params(alpha=5, tol=1e-10).fit(NUMBERS, LABELS[2])
    expected = lk.LogisticRegression(alpha=5).fit(NUMBERS, LABELS[2])
    assert_allclose(refitted.coef_, expected.coef_, atol=1e-5)


def make_level_frame(levels, dtype=None):
    codes = np.arange(300) % (len(levels) + 1) - 1
    return pd.DataFrame({"dose": pd.Categorical.from_codes(codes, pd.Index(levels, dtype))})


FRACTIONS = {
    "float64": make_level_frame([0.1, 0.2, 0.3, 2]),
    "float32": make_level_frame([0.1, 0.2, 0.3, 2], "float32"),
    "Decimal": make_level_frame(list(map(Decimal, ["0.10", "0.2", "0.3", "2"]))),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("C", [1, np.inf])
@pytest.mark.parametrize("fitted", FRACTIONS)
def test_fractional_levels_match_in_every_precision(fitted, C):
    model = lk.LogisticRegression(C=C).fit(FRACTIONS[fitted], LABELS[2])
    stored = pickle.dumps(model.to_sklearn())
    assert b"logit_kernels" not in stored
    expected = model.predict_proba(FRACTIONS[fitted])
    for new in FRACTIONS.values():
        assert_allclose(model.predict_proba(new), expected)
        assert_allclose(pickle.loads(stored).predict_proba(new), expected)


@pytest.mark.parametrize(("fitted", "new"), [(["1", "2"], [1, 2]), ([1, 2], ["1", "2"])])
def test_levels_of_another_type_raise(fitted, new):
    model = lk.LogisticRegression().fit(make_level_frame(fitted), LABELS[2])
    exported = pickle.loads(pickle.dumps(model.to_sklearn()))
    for frame in (make_level_frame(new), pd.DataFrame({"dose": new}), pl.DataFrame({"dose": new})):
        with pytest.raises(TypeError, match=r"column 'dose'.* must be an instance of"):
            exported.predict_proba(frame)


def test_mixed_levels_raise():
    model = lk.LogisticRegression().fit(make_level_frame([1, "2", 3]), LABELS[2])
    with pytest.raises(ValueError, match=r"column 'dose', which mixes .* to one type"):
        model.to_sklearn()
