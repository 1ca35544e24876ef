# Every target sets up what it needs: environment.yml where there is a conda of any kind, else a venv and pip.
ENV ?= .rankpick-env
CONDA ?= $(firstword $(shell for tool in micromamba mamba conda; do command -v $$tool || true; done))
PYTHON ?= python3
RUN := $(ENV)/bin/python -m

.PHONY: report test lint lab

report: $(ENV)/.ready
	$(RUN) rankpick run $(wildcard params/*.yml params/*.yaml)

test: $(ENV)/.ready
	$(RUN) pytest

lint: $(ENV)/.ready
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(ENV)/bin/lint-imports --no-cache --no-logo

lab: $(ENV)/.ready
	$(RUN) jupyterlab

$(ENV)/.ready: environment.yml pyproject.toml
	rm -rf $(ENV)
ifeq ($(CONDA),)
	$(PYTHON) -m venv $(ENV)
	$(RUN) pip install --quiet jupyterlab --editable '.[dev]'
else
	CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true $(CONDA) env create --quiet --prefix "$(abspath $(ENV))" --file environment.yml
endif
	touch $@
