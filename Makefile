# Needs only Python 3.11 or later, and make. Everything else goes into .venv/ and .servers/.
PYTHON ?= python3
BIN := .venv/bin
LOCK := requirements.lock
# The resolver has an environment of its own, so `make lock` works while .venv cannot be installed.
UV := .venv/uv/bin/uv
BENCH ?= cluster stored files planning large_cluster dashboard webhook notify reconcile
IMAGE ?= gpu-rightsizer:0.1.0
# One more than a small machine has cores, because a test often waits for a rollout, a retry or a page.
WORKERS ?= 3
# A worker takes whole files, in the order that tests/conftest.py gives them: the longest first.
BY_FILE := --dist loadfile --no-loadscope-reorder
ENGINE ?= $(firstword $(foreach engine,docker podman buildah,$(if $(shell command -v $(engine)),$(engine))))

# Without cached bytecode, every worker of every run compiles all the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo quick test lint bench lock image

install: .venv/installed

demo: install
	$(BIN)/recommend --demo --namespace ml0

quick: .venv/installed-dev
	$(BIN)/pytest --quick -n 2 $(BY_FILE)

test: .venv/installed-dev
	$(BIN)/python -m tests.servers.binaries
	$(BIN)/pytest -n $(WORKERS) $(BY_FILE) --durations=25

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	for part in $(BENCH); do $(BIN)/python -m benchmarks.$$part || exit; done

# Keeps each pin that still fits. LOCK_FLAGS=--upgrade, or --upgrade-package=NAME, moves them.
lock: $(UV)
	$(UV) pip compile pyproject.toml --all-extras --universal --python-version 3.11 --quiet \
		--custom-compile-command 'make lock' --annotation-style line --output-file $(LOCK) $(LOCK_FLAGS)

image:
	$(if $(ENGINE),,$(error Install Docker, Podman or Buildah, or name one with ENGINE=))
	$(ENGINE) build --file deploy/Dockerfile --tag $(IMAGE) $(IMAGE_FLAGS) .

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(UV):
	$(PYTHON) -m venv .venv/uv
	.venv/uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml $(LOCK) | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint $(LOCK) --editable .
	touch $@

.venv/installed-dev: pyproject.toml $(LOCK) | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint $(LOCK) --editable '.[dev]'
	touch $@ .venv/installed
