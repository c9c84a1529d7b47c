PYTHON ?= python3
BIN := .venv/bin
# Each core has a worker, so the programs that tests start must not spin up threads of their own.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal
# PyTorch's own builds for CPUs. The usual ones for Linux bring 4 GB of CUDA libraries.
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

.PHONY: demo test test-slow lint docs gpu install

demo: .venv/demo
	@$(BIN)/streamcl run --out runs/demo --overwrite

# For another CPU's precision: make test ARGS=--cpu-precision=bf16
test: install
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)
	$(PYTEST) tests/second_device $(ARGS)

docs: install
	$(BIN)/python docs/reference/generate.py
	$(BIN)/python -m benchmarks

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# It takes your own Python, since torch must be the build for your CUDA driver.
gpu:
	$(if $(DATA),,$(error give the folder that holds cifar10, as in: make gpu DATA=PATH))
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no GPU')"
	$(PYTHON) -m pytest -q -m gpu
	$(PYTHON) -m benchmarks speed --device cuda --data "$(DATA)" --cases update stream evaluation scale tree

install: .venv/installed

.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[dev]"
	touch $@ .venv/demo

.venv/demo: setup.cfg pyproject.toml
	@echo "Installing streamcl and what it needs into .venv, without the development tools."
	@$(PYTHON) -m venv .venv
	@command -v nvidia-smi >/dev/null \
		|| $(BIN)/pip install -q --retries 0 --index-url $(TORCH_CPU_INDEX) --no-deps torch torchvision 2>/dev/null \
		|| echo "PyTorch's small build for CPUs is out of reach, so the usual one is installed."
	@$(BIN)/pip install -q --editable .
	@touch $@
