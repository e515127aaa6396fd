PYTHON ?= python3
LAGGING_PYTHON ?= python3.12
BIN := .venv/bin
BASE ?= main
RANGE ?= HEAD^!
SELECTION = --cases='$(value CASES)' $(if $(SUITE),--suite $(SUITE))
RUN ?= runs/full.json
# The tests need every instruction set. Until they are wanted, this CPU's is enough.
BUILD = $(if $(wildcard .venv/dev),test,native)
SOURCES := setup.py $(shell find kernels -name '*.py' -o -name '*.p[xy][dix]' -o -name '*.h')
INSTALL := LOGIT_KERNELS_BUILD=none $(BIN)/python -m pip install --quiet --no-compile \
	--disable-pip-version-check
MAKEFLAGS += --no-print-directory
# pip compiles no bytecode, so that only what is imported gets it. Python must be free to keep it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench test lint build dev rivals sanitize history continuous baseline check-speed \
	gate-experiment figures

bench: build ## Check and time every backend and rival. ARGS=--quick takes seconds.
	$(BIN)/logit-bench $(ARGS)

test: dev ## Run the tests, and each benchmark once at its smallest size.
	$(BIN)/pytest tests/speed -q -m smallest --benchmark-disable
	@# BLAS's idle threads would spin on the other workers' cores.
	OPENBLAS_THREAD_TIMEOUT=8 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

build: .venv/tools ## Install what is missing, and compile what was edited, side by side.
	@$(MAKE) --silent -j2 .venv/installed .venv/built-$(BUILD)

dev: .venv/tools ## The same, with the tools for tests and every instruction set.
	@$(MAKE) --silent -j2 .venv/dev .venv/built-test

.venv/tools:
	@$(PYTHON) tools/prerequisites.py
	@echo "Making .venv, with the tools to build."
	@$(PYTHON) -m venv .venv
	@$(INSTALL) "setuptools>=84" "Cython>=3.3" "numpy>=2.5"
	@touch $@

.venv/installed: pyproject.toml
	@echo "Installing SciPy, Numba and scikit-learn."
	@$(INSTALL) --no-build-isolation --editable .
	@touch $@

.venv/dev: pyproject.toml
	@echo "Installing the tools for tests."
	@$(INSTALL) --no-build-isolation --editable ".[dev]"
	@touch .venv/installed $@

.venv/built-%: $(SOURCES)
	@echo "Compiling the kernels. The first time takes about a minute."
	@LOGIT_KERNELS_BUILD=$* $(BIN)/python setup.py --quiet build_ext --inplace
	@touch $@

rivals: build ## Add JAX, PyTorch and the other optional rivals.
	$(INSTALL) --no-build-isolation --editable ".[rivals]"
	@echo "adelie needs Python 3.12 (set LAGGING_PYTHON), and Intel's extension scikit-learn 1.9."
	$(LAGGING_PYTHON) -m venv .venv/lagging
	.venv/lagging/bin/pip install --quiet "scikit-learn==1.9.*" matplotlib ipython \
		"scikit-learn-intelex; platform_machine == 'x86_64'"
	@# Without its pin on NumPy 1.
	-.venv/lagging/bin/pip install --quiet --no-deps --only-binary :all: adelie

sanitize: dev ## Run the kernels and the pool under the address, undefined and thread sanitizers.
	$(BIN)/python tools/sanitize.py

history: dev ## Run asv over RANGE, and publish the site to .asv/html. ARGS go to `asv run`.
	$(BIN)/python tools/history.py "$(RANGE)" $(ARGS)

continuous: dev ## Fail if HEAD is slower than BASE. CASES is a pattern that selects cases.
	$(BIN)/python tools/gates.py continuous "$(BASE)" $(SELECTION)

baseline: dev ## Save the working tree's build and its pytest-benchmark timings.
	$(BIN)/python tools/gates.py baseline

check-speed: dev ## Fail if the working tree is slower than the baseline. It takes CASES too.
	$(BIN)/python tools/gates.py check $(SELECTION)

gate-experiment: dev ## Measure the gates' false alarms and misses beside a busy program.
	$(BIN)/python tools/gate_experiment.py $(ARGS)

figures: dev ## Rewrite the figures in the README and docs from the saved run RUN.
	$(BIN)/python tools/update_figures.py $(RUN)
