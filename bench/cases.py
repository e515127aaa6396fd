"""The benchmark cases that asv, pytest-benchmark and logit-bench share."""

import random
from dataclasses import dataclass, replace
from typing import Any

FUNCTIONS = ("sigmoid", "score", "log_loss", "gradient", "loss_and_gradient")
KERNELS = (*FUNCTIONS, "packed", "stack", "minibatch", "objective", "hessian", "hessp")
L1_RATIOS = {"fit": 0.0, "fit_l1": 1.0, "fit_elastic": 0.5, "fit_cv": 0.0, "path": 1.0}
L1_RATIOS |= {"fit_summary": 0.0, "fit_firth": 0.0}
SINGLE_FITS = ("fit", "fit_l1", "fit_elastic")
ESTIMATORS = (*L1_RATIOS, "predict_proba")
OPERATIONS = KERNELS + ESTIMATORS
BACKENDS = ("python", "numpy", "numba", "cython")
MAX_PYTHON_VALUES = (
    20_000  # With more values than this, a pure-Python call takes too long to repeat.
)
SUITES = ("quick", "standard", "full")  # Each suite includes the preceding ones.


@dataclass(frozen=True)
class Case:
    """An operation and a description of its input. The field names are part of the saved format."""

    operation: str
    rows: int
    columns: int
    precision: str = "float64"
    # The layout is C, F, csr, csc or frame. A rival that cannot read a frame receives CSR.
    layout: str = "C"
    classes: int = 2
    # The source names a generator in generators.py, a real data set or a user's data.
    source: str = "normal"
    entries: int = 0  # This is the mean number of stored values in a sparse row.
    # The variants are saturated, weighted, bool-labels, int-labels and int8-data.
    variant: str = ""
    batch: int = 0  # This is the model count of a stack, or the row count of a minibatch.
    C: float = 1.0  # This is the inverse penalty strength of a fit.

    @property
    def value_count(self) -> int:
        return self.rows * (self.entries or self.columns)

    @property
    def is_sparse(self) -> bool:
        return self.layout in ("csr", "csc", "frame")

    @property
    def label(self) -> str:
        """A description of the input for display."""
        shape = (
            f"{self.rows:,}" if self.operation == "sigmoid" else f"{self.rows:,} × {self.columns:,}"
        )
        return " ".join([shape, *self._list_traits()])

    @property
    def id(self) -> str:
        """A stable name, which saved histories and baselines match on."""
        traits = [trait.replace(" ", "-") for trait in self._list_traits()]
        return "-".join([self.operation, f"{self.rows}x{self.columns}", *traits])

    def _list_traits(self) -> list[str]:
        traits = []
        if self.source not in ("normal", ""):
            traits.append(self.source.replace("_", " "))
        if self.precision != "float64":
            traits.append(self.precision)
        if self.layout != "C":
            traits.append(self.layout)
        if self.classes > 2:
            traits.append(f"{self.classes} classes")
        if self.variant:
            traits.append(self.variant)
        if self.batch:
            traits.append(f"{self.batch:,} {'models' if self.operation == 'stack' else 'rows'}")
        if self.C != 1:
            traits.append(f"C={self.C:g}")
        return traits

    def get_backends(self) -> tuple[str, ...]:
        """Return the backends that run this case. An estimator always uses "auto"."""
        if self.operation in ESTIMATORS:
            return ("auto",)
        model_count = self.batch_size if self.operation == "stack" else 1
        work = self.value_count * (self.classes - 1) * model_count
        return BACKENDS if work <= MAX_PYTHON_VALUES else BACKENDS[1:]

    @property
    def batch_size(self) -> int:
        return self.batch or 32

    @property
    def rival_case(self) -> Case:
        """The equivalent case for a rival, which has no `Objective`, packing or frame layout."""
        is_fused = self.operation in ("objective", "packed")
        operation = "loss_and_gradient" if is_fused else self.operation
        return replace(self, operation=operation, layout=self.layout.replace("frame", "csr"))


def _create_fused_case(rows: int, columns: int, **traits: Any) -> Case:
    return Case("loss_and_gradient", rows, columns, **traits)


def expand_operations(operations: str, *cases: Case) -> list[Case]:
    """Return each of `cases` with each of the space-separated `operations`."""
    return [replace(case, operation=name) for name in operations.split() for case in cases]


TINY = _create_fused_case(200, 3)
SMALL = _create_fused_case(1000, 5)
MEDIUM = _create_fused_case(20_000, 20)
TALL = _create_fused_case(1_000_000, 20)
LARGE = _create_fused_case(500_000, 100)
WIDE = _create_fused_case(50_000, 1000)
NARROW = _create_fused_case(1_000_000, 5)
FEW_ROWS = _create_fused_case(100, 5000)
CANCER = _create_fused_case(569, 30, source="breast_cancer")
DIGITS = _create_fused_case(1797, 64, source="digits", classes=10)
WINE = _create_fused_case(178, 13, source="wine", classes=3)
MESSAGES = _create_fused_case(5000, 9000, layout="csr", source="text", entries=15)
DOCUMENTS = _create_fused_case(100_000, 47_000, layout="csr", source="text", entries=70)
TOPICS = _create_fused_case(20_000, 10_000, layout="csr", source="text", entries=40, classes=8)
ARTICLES = _create_fused_case(20_000, 30_000, layout="csr", source="text", entries=60)
MANY_CLASSES = _create_fused_case(100_000, 50, classes=7)
TABLE = _create_fused_case(6000, 85, source="correlated")
CARAVAN = _create_fused_case(5822, 85, source="caravan")
LOANS = _create_fused_case(9857, 119, source="lending_club")
CELLS = _create_fused_case(2019, 56, source="cells")
SPEECH = _create_fused_case(252, 751, source="speech")
FERTILITY = _create_fused_case(254_654, 12, source="fertility")
CHURN = _create_fused_case(5000, 73, source="churn")
REAL_TABLES = [
    *(CARAVAN, LOANS, CELLS, SPEECH, FERTILITY, CHURN),
    _create_fused_case(150, 4, source="iris", classes=3),
    _create_fused_case(1070, 18, source="orange_juice"),
    _create_fused_case(4331, 26, source="job_queue", classes=4),
    _create_fused_case(189, 500, source="tissues", classes=7),
    _create_fused_case(53_940, 22, source="diamonds", classes=5),
]
ONE_HOT = _create_fused_case(500_000, 1750, layout="csr", source="one_hot", entries=8)
COUNTS = _create_fused_case(100_000, 20, source="counts")
FRAME = _create_fused_case(330_000, 474, layout="frame", source="mixed", entries=11)
HASHED = _create_fused_case(100_000, 2**22, layout="csr", source="hashed", entries=12)
FRAMES = [
    _create_fused_case(300_000, columns, layout="frame", source="mixed", entries=4 + categories)
    for columns, categories in [(60, 3), (170, 5), (900, 4)]
]
PACKED = [
    *(CARAVAN, LOANS, CHURN, FERTILITY, DIGITS, ONE_HOT, MESSAGES, DOCUMENTS, FRAME),
    *(replace(case, source="counts") for case in (TALL, LARGE)),
    _create_fused_case(60_000, 784, source="pixels"),
    _create_fused_case(17_000, 2000, source="genotypes"),
    replace(LOANS, layout="frame", entries=22),
    replace(DOCUMENTS, layout="csc"),
]
SPARSE_L1 = [MESSAGES, ARTICLES, replace(ONE_HOT, rows=100_000)]
DENSE = [
    TINY,
    SMALL,
    CANCER,
    MEDIUM,
    NARROW,
    TALL,
    LARGE,
    _create_fused_case(10_000, 784),
    WIDE,
]
_SHAPES = [
    _create_fused_case(100, 2),
    SMALL,
    MEDIUM,
    FEW_ROWS,
    _create_fused_case(2_000_000, 2),
    TALL,
    _create_fused_case(20_000, 1000),
]
_STORAGE_OPTIONS: list[dict[str, Any]] = [
    {},
    {"layout": "F"},
    {"precision": "float32"},
    {"precision": "float32", "layout": "F"},
]

QUICK = [TINY, SMALL, CANCER, *expand_operations("score", SMALL), Case("sigmoid", 1000, 1)]
STANDARD = [
    *DENSE,
    replace(TALL, precision="float32"),
    replace(TALL, layout="F"),
    MESSAGES,
    DIGITS,
    *expand_operations("score", MEDIUM),
    *expand_operations("log_loss gradient hessian hessp", MEDIUM),
    *expand_operations("objective", TINY),
    *expand_operations("packed", COUNTS),
    Case("stack", 1000, 25, batch=64),
    Case("minibatch", 100_000, 20, batch=32),
    Case("sigmoid", 100_000, 1),
    *expand_operations("fit fit_l1", CANCER),
    *expand_operations("fit", TABLE),
]
FULL = [
    *(replace(case, **options) for options in _STORAGE_OPTIONS for case in _SHAPES),
    DOCUMENTS,
    replace(DOCUMENTS, precision="float32"),
    replace(DOCUMENTS, layout="csc"),
    *(
        replace(MEDIUM, variant=variant)
        for variant in ["saturated", "weighted", "bool-labels", "int-labels"]
    ),
    replace(TALL, variant="int8-data"),
    MANY_CLASSES,
    _create_fused_case(5000, 784, classes=10),
    TOPICS,
    *expand_operations("score log_loss gradient", TINY, FEW_ROWS, TALL, MESSAGES),
    *expand_operations("score log_loss gradient", replace(LARGE, precision="float32", layout="F")),
    *expand_operations("score loss_and_gradient", _create_fused_case(1, 20), ONE_HOT),
    *expand_operations("packed", *PACKED),
    *(
        Case("stack", rows, columns, batch=model_count)
        for rows, columns, model_count in [(100_000, 50, 32), (200, 3, 1000), (5000, 200, 24)]
    ),
    _create_fused_case(30_000, 768, precision="float32", classes=100),
    _create_fused_case(5000, 2048, precision="float32", classes=1000),
    *expand_operations(
        "loss_and_gradient predict_proba", _create_fused_case(20_000, 100, classes=300)
    ),
    *(Case("sigmoid", rows, 1) for rows in (1, 10_000_000)),
    Case("sigmoid", 100_000, 1, "float32"),
    *expand_operations("hessian hessp", CANCER, _create_fused_case(50_000, 200), WINE, DIGITS),
    *expand_operations("hessp", DOCUMENTS),
    *expand_operations(
        "fit",
        _create_fused_case(300, 13),
        _create_fused_case(10_000, 3),
        WINE,
        DIGITS,
        TALL,
        _create_fused_case(100_000, 300),
    ),
    *expand_operations("fit", _create_fused_case(200, 20_000), MANY_CLASSES, MESSAGES, DOCUMENTS),
    *expand_operations(
        "fit_l1", TABLE, _create_fused_case(200_000, 20), _create_fused_case(200, 20_000), MESSAGES
    ),
    *expand_operations("fit_elastic", CANCER, TABLE, MESSAGES),
    *expand_operations("fit_cv", CANCER, MEDIUM, CHURN),
    *expand_operations("fit", *REAL_TABLES),
    *expand_operations("fit_l1", CARAVAN, CELLS, SPEECH, FERTILITY),
    *expand_operations("fit_elastic", CARAVAN, LOANS),
    *expand_operations("fit_l1", *(replace(case, C=C) for case in SPARSE_L1 for C in (1, 10, 100))),
    *expand_operations(
        "fit_l1",
        _create_fused_case(5000, 20_000, layout="csr", source="text", entries=60, classes=10),
    ),
    *expand_operations("fit fit_l1", HASHED),
    *expand_operations("fit", *FRAMES, _create_fused_case(1000, 6, source="counts")),
    *expand_operations(
        "path",
        _create_fused_case(200, 20_000),
        _create_fused_case(1000, 1000),
        _create_fused_case(50_000, 100),
        ARTICLES,
    ),
    *expand_operations("path", CARAVAN, SPEECH, MESSAGES),
    *expand_operations(
        "fit_summary",
        SMALL,
        _create_fused_case(100_000, 20),
        _create_fused_case(100_000, 100, source="counts"),
    ),
    *expand_operations(
        "fit_firth",
        _create_fused_case(100, 4),
        _create_fused_case(2000, 20),
        _create_fused_case(50_000, 50),
    ),
    *expand_operations("predict_proba", _create_fused_case(1, 20), TALL),
]

LADDER = [SMALL, COUNTS]

# asv and pytest-benchmark track these cases' wall time. The gates use builds/cases.py.
TRACKED = [*QUICK, MEDIUM, TALL, replace(TALL, precision="float32", layout="F"), MESSAGES, DIGITS]
TRACKED += [
    *expand_operations("objective", TINY),
    *expand_operations("hessian", MEDIUM),
    *expand_operations("packed", COUNTS),
    *expand_operations("fit", CANCER, TALL, MESSAGES),
]


def get_suite(name: str) -> list[Case]:
    """Return the cases of suite `name`, ordered so that those on the same data are adjacent."""
    cases = [QUICK, STANDARD, FULL][: SUITES.index(name) + 1]
    unique = dict.fromkeys(case for part in cases for case in part)
    return sorted(
        unique, key=lambda case: (case.value_count, case.label, OPERATIONS.index(case.operation))
    )


def generate_random_cases(count: int, seed: int) -> list[Case]:
    """Return `count` cases with log-uniform shapes, for which no implementation was tuned."""
    rng = random.Random(seed)
    cases = []
    for _ in range(count):
        columns = round(2 * 2500 ** rng.random())
        rows = round(100 * (2e7 / columns / 100) ** rng.random())
        cases.append(Case(rng.choice(FUNCTIONS[1:]), rows, columns, **rng.choice(_STORAGE_OPTIONS)))
    return cases
