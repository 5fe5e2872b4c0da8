PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable

.PHONY: demo test test-newest lint bench docs

demo: .venv/installed
	$(BIN)/jaxrlhf train configs/sentiment.yaml

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 $(ARGS)

test-newest: .venv-newest/installed
	.venv-newest/bin/pytest --numprocesses 2 -m 'not oracle' $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/shellcheck -x .ci/run */*.sh examples/*/*.sh
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/installed
	$(BIN)/python -m benchmarks.compare $(ARGS)

docs: .venv/installed
	$(BIN)/python docs/write_configuration.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[test,oracles,lint]'
	touch $@ .venv/installed

# Python 3.12 gets the newest JAX. This environment has no PyTorch. The variable is for those who use pyenv.
.venv-newest/installed: pyproject.toml constraints.txt
	PYENV_VERSION=3.12 python3.12 -m venv $(@D)
	$(subst $(BIN),$(@D)/bin,$(INSTALL)) '.[test]'
	touch $@
