PYTHON ?= python3
VENV ?= .venv
RECIPE ?= keywords2text

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# A value as one shell word, whatever quotes or spaces it holds.
quote = '$(subst ','\'',$(1))'

.PHONY: help finetune test lint format bench

help:
	@echo 'make finetune RECIPE=keywords2text [DATA=file] [MODEL=name] [ARGS="key=value ..."]'
	@echo 'make test      run the tests'
	@echo 'make lint      run ruff, mypy and the import contracts'
	@echo 'make format    let ruff fix and format the code'
	@echo 'make bench     time the constraints against free decoding'

finetune: $(VENV)/installed
	@$(BIN)/hfrecipes run $(call quote,$(RECIPE)) $(if $(DATA),--data $(call quote,$(DATA))) $(if $(MODEL),--model $(call quote,$(MODEL))) $(ARGS)

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadfile $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: $(VENV)/installed
	$(BIN)/python benchmarks/keyword_speed.py --model $(call quote,$(or $(MODEL),google/flan-t5-small)) --data $(call quote,$(or $(DATA),recipes/samples/keywords.jsonl))
	$(BIN)/python benchmarks/verse_speed.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "hfrecipes needs Python 3.11 or later: add PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo 'Installing into $(VENV). The first time, this takes a few minutes.'
	@$(INSTALL) --editable .
	@touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo 'Installing into $(VENV), with the test tools. The first time, this takes a few minutes.'
	@$(INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/installed
