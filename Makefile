PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
RECIPE ?= keywords2text

# Only what is imported gets compiled, the first time. Without that cache, every start takes three times as long.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# A value as one shell word, whatever quotes or spaces it holds.
quote = '$(subst ','\'',$(1))'

.PHONY: help finetune test test-oldest conformance lint format wheel bench gpu-check gpu-bench

help:
	@echo 'make finetune RECIPE=keywords2text [DATA=file] [MODEL=name] [ARGS="key=value ..."]'
	@echo 'make test      run the tests; ARGS=--slow adds the slow ones'
	@echo 'make test-oldest  run the tests at the lower bounds of pyproject.toml, in $(OLDEST)'
	@echo 'make conformance  check every model family, and write their table in docs/training.md'
	@echo 'make lint      run ruff, mypy and the import contracts'
	@echo 'make format    let ruff fix and format the code'
	@echo 'make wheel     build the wheel, and run it from another folder'
	@echo 'make bench     time training against a plain Trainer script and TRL [DATA=folder] [ARGS=rows]'
	@echo 'make gpu-check  run every recipe on a GPU, against the CPU [BIN=ENVIRONMENT/bin]'
	@echo 'make gpu-bench  time training on a GPU [BIN=ENVIRONMENT/bin]'

finetune: $(VENV)/installed
	@$(BIN)/hfrecipes run $(call quote,$(RECIPE)) $(if $(DATA),--data $(call quote,$(DATA))) $(if $(MODEL),--model $(call quote,$(MODEL))) $(ARGS)

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder $(ARGS)

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder $(ARGS)

conformance: $(VENV)/installed-dev
	$(BIN)/python -m tests.conformance.report $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

wheel: $(VENV)/installed-dev
	$(BIN)/python tests/installed_wheel.py

bench: $(VENV)/installed-bench
	$(BIN)/python benchmarks/speed/compare.py $(if $(DATA),--data $(call quote,$(DATA))) $(ARGS)

# With BIN, they use that environment as it is, for a machine with no network.
gpu-check gpu-bench: $(if $(filter command line,$(origin BIN)),,$(VENV)/installed-dev)
	$(BIN)/python -m benchmarks.gpu.$(@:gpu-%=%) $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hfrecipes needs Python 3.11 or later: add PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo 'Installing into $(VENV). The first time, this takes a few minutes.'
	@$(INSTALL) --editable .
	@touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo 'Installing into $(VENV), with the test tools. The first time, this takes a few minutes.'
	@$(INSTALL) --editable '.[dev,bench]'
	@touch $@ $(VENV)/installed

$(VENV)/installed-bench: pyproject.toml constraints.txt | $(BIN)/python
	@$(INSTALL) --editable '.[bench]'
	@touch $@ $(VENV)/installed

$(OLDEST)/installed: pyproject.toml tests/lower_bounds.py
	@echo 'Installing the lower bounds into $(OLDEST). The first time, this takes a few minutes.'
	@$(PYTHON) -m venv $(OLDEST)
	@$(OLDEST)/bin/python tests/lower_bounds.py > $(OLDEST)/constraints.txt
	@$(OLDEST)/bin/python -m pip install --quiet --no-compile --constraint $(OLDEST)/constraints.txt --editable '.[dev]'
	@touch $@
