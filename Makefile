# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint sweep programs states scripts bench

demo: .venv/demo
	$(BIN)/python examples/digits.py
	$(BIN)/python -m benchmarks.demo

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sweep: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m sweep --docs docs/operators.md

programs: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m programs 20000

states: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m states 20000

scripts: .venv/dev
	PYTHONPATH=tests $(BIN)/python -m scripts 20000

bench: .venv/bench
	$(BIN)/python -m benchmarks

# The figures in the docs are for this release of torch.
.venv/torch:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

.venv/demo: .venv/torch pyproject.toml
	$(BIN)/pip install --quiet --editable '.[demo]'
	touch $@

# OpenVINO needs only NumPy. Its other dependency sends telemetry.
.venv/bench: .venv/torch pyproject.toml
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/pip install --quiet --no-deps openvino
	touch $@

# Triton's interpreter and compiler run without a GPU, and without the packages that one needs.
.venv/dev: .venv/torch pyproject.toml
	$(BIN)/pip install --quiet --editable '.[dev]'
	[ "$$(uname)" != Linux ] || $(BIN)/pip install --quiet --no-deps triton==3.9.0
	touch $@
