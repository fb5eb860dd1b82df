PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-torch-range

demo: .venv/kernels-installed
	$(BIN)/autotune-model demo

test: .venv/test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy -p autotune_model
	$(BIN)/pytest -n 2

# The ops make private calls into torch, so try the oldest and the newest that setup.cfg allows.
TORCH_VERSIONS ?= 2.9.1 2.14.1

test-torch-range:
	set -e; venv=$$(mktemp -d); trap 'rm -rf "$$venv"' EXIT; \
	for version in $(TORCH_VERSIONS); do \
		$(PYTHON) -m venv --clear "$$venv"; \
		"$$venv/bin/pip" install --quiet --no-compile torch==$$version ".[runtime]" hypothesis pytest; \
		"$$venv/bin/pytest" -q tests/autotune_model/ops tests/autotune_model/tuning/test_autotune.py; \
	done

.venv/kernels-installed: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[kernels]"
	touch $@

# The tests drive only FlashInfer's autotuner; its kernels' libraries could move our pins.
.venv/test-installed: .venv/kernels-installed
	$(BIN)/pip install --quiet --editable ".[test]"
	$(BIN)/pip install --quiet --no-deps --no-compile \
		"flashinfer-python==0.7.8; python_version >= '3.11'"
	touch $@
