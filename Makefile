# Needs only Python 3.11 or later, and make. Everything else goes into .venv/ and .servers/.
PYTHON ?= python3
BIN := .venv/bin
BENCH ?= cluster stored files planning dashboard

.PHONY: install demo test lint bench

install: .venv/installed

demo: install
	$(BIN)/recommend --demo --namespace ml0

test: .venv/installed-dev
	$(BIN)/python -m tests.servers.binaries
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	for part in $(BENCH); do $(BIN)/python -m benchmarks.$$part || exit; done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
