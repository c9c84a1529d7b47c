PYTHON ?= python3
BIN := .venv/bin
# Each core has a worker, so the programs that tests start must not spin up threads of their own.
# They see no GPU, so that they give the same on every machine. `make gpu` has the rest.
PYTEST := CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal
# PyTorch's own builds for CPUs. The usual ones for Linux bring 4 GB of CUDA libraries.
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

.PHONY: demo test test-slow lint docs gpu wheels install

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
GPU_PYTHON = PYTHONPATH=build/site:$$PYTHONPATH $(PYTHON)
GPU_PYTEST = OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal
gpu:
	$(if $(wildcard wheels/*.whl),$(PYTHON) -m pip install -q --no-index --no-deps --upgrade --target build/site wheels/*.whl)
	$(GPU_PYTEST) -m gpu $$(grep -rl --include='test_*.py' mark.gpu tests)
	SECOND_DEVICE=cuda $(GPU_PYTEST) tests/second_device/test_images.py tests/second_device/test_methods.py
	$(GPU_PYTHON) -m benchmarks gpu --device cuda

# What a machine with torch and the usual scientific packages lacks, for one that has no network.
WHEEL_PYTHON ?= 3.12
WHEELS := $(BIN)/pip download -q --only-binary=:all: --python-version $(WHEEL_PYTHON) --dest wheels
wheels: install
	rm -rf wheels
	$(WHEELS) pydantic
	$(WHEELS) --no-deps river narwhals
	$(BIN)/pip wheel -q --no-deps --wheel-dir wheels liac-arff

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
