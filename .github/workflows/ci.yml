name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.14" }
          - { os: ubuntu-latest, python: "3.15" }
          - { os: ubuntu-24.04-arm, python: "3.14" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run

  beside-skl2onnx:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: pip install ".[dev]" "scikit-learn==1.9.*"
      - run: pytest -q tests/estimators/test_export.py tests/estimators/test_estimator.py tests/estimators/test_cross_validation.py

  free-threaded:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14t"
      # DuckDB has no free-threaded wheel.
      - run: pip install numba scikit-learn pytest hypothesis mpmath && pip install --no-deps .
      - run: pytest -q tests/backends/test_process.py tests/backends/test_equivalence.py -k "cython or gil or callers"

  sanitize:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make sanitize
