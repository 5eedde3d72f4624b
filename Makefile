PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/demo.stamp
	$(BIN)/treadle demo

test: lint
	$(BIN)/pytest -n 2

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.stamp: pyproject.toml constraints-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet -c constraints-dev.txt -e ".[demo]"
	touch $@

$(VENV)/dev.stamp: pyproject.toml constraints-dev.txt requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet -r requirements-dev.txt -e ".[all]"
	touch $@
