# The tests' oracles need the Python in .python-version. The product runs on that one and on the newest.
PYTHON ?= python3
TEST_PYTHON := $(shell cat .python-version)
NEWEST_PYTHON := 3.15
BIN := .venv/bin
# Exports are also read by transformers 4. These come before the libraries of .venv, whose PyTorch they use.
OLD_TRANSFORMERS := transformers==4.57.6 huggingface-hub==0.36.2 tokenizers==0.22.2

# $(call environment,PYTHON,WHAT) makes the target's folder anew, so that no older Python or library stays in it.
define environment
	$(1) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable '$(2)'
	touch $@
endef

.PHONY: demo test test-newest lint bench docs

demo: .venv-demo/ready
	.venv-demo/bin/jaxrlhf train configs/sentiment.yaml

test: .venv/ready .venv-transformers-4/ready
	$(BIN)/pytest --numprocesses 2 $(ARGS)

test-newest: .venv-newest/ready
	.venv-newest/bin/pytest --numprocesses 2 -m 'newest and not oracle' $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/shellcheck -x .ci/run */*.sh examples/*/*.sh
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv-demo/ready
	.venv-demo/bin/python -m benchmarks.compare $(ARGS)

docs: .venv/ready
	$(BIN)/python docs/write_configuration.py

.venv-demo/ready: pyproject.toml constraints.txt
	$(call environment,$(PYTHON),.)

# PYENV_VERSION is for those who use pyenv, and is harmless to others.
.venv/ready: EXTRAS := test,oracles,lint
.venv/ready: pyproject.toml constraints.txt .python-version
	$(call environment,PYENV_VERSION=$(TEST_PYTHON) python$(TEST_PYTHON),.[$(EXTRAS)])

.venv-newest/ready: pyproject.toml constraints.txt
	$(call environment,PYENV_VERSION=$(NEWEST_PYTHON) python$(NEWEST_PYTHON),.[test])

.venv-transformers-4/ready: Makefile .venv/ready
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $(@D) $(OLD_TRANSFORMERS)
	touch $@
