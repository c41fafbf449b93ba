PYTHON_VERSION := $(file < .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin

.PHONY: demo test test-slow lint gpu slurm image manifests

demo: .venv/installed
	$(BIN)/tuner run quickstart

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Everything that needs a GPU, within 10 minutes. Without one, the tests skip and the benchmark uses the CPU.
gpu: .venv/installed
	$(BIN)/python -m benchmarks.speed $(WORKLOADS) --epochs 2 --sample 2 --trials-per-gpu 4 8 --cold-only --timeout 480
	timeout 100 $(BIN)/pytest tests/training -k "gpu or cuda or graph"

# Checks that are too slow for CI, or that need files from outside the project.
test-slow: .venv/installed
	$(BIN)/pytest -m slow

slurm: .venv/installed
	$(BIN)/pytest tests/deploy/test_slurm.py tests/deploy/slurm_faults.py

image: .venv/installed
	PYTHON=$(BIN)/python docker/check-image.sh

manifests: .venv/installed
	$(BIN)/python docker/validate_manifests.py $(CRD)

# Ray has no build for a later Python. uv downloads this version if the machine lacks it.
.venv/bin/python:
	@if $(PYTHON) -c '' 2>/dev/null; then $(PYTHON) -m venv .venv; \
	elif command -v uv >/dev/null; then uv venv --seed --python $(PYTHON_VERSION) .venv; \
	else echo 'tuner needs Python $(PYTHON_VERSION): run "pipx install uv", then make again; uv downloads it.' >&2; exit 2; fi

.venv/installed: pyproject.toml | .venv/bin/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
