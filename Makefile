PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu install

demo: install
	$(BIN)/streamcl run --out runs/demo --overwrite

test: install
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# It takes your own Python, since torch must be the build for your CUDA driver.
gpu:
	$(if $(DATA),,$(error give CIFAR-10's folder, as in: make gpu DATA=PATH))
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU')"
	$(PYTHON) -m pytest -q -m gpu
	$(PYTHON) benchmarks/speed.py --device cuda --data "$(DATA)" --only update stream evaluation scale tree

install: .venv/installed

.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@
