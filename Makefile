# `make demo` and `make test` set up .venv on first use. Models are downloaded once into the user's cache folder.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
ON_GPU := $(BIN)/python -m tests.soft_gpu $(BIN)/python -m pytest tests/gpu

export OPENVINO_TELEMETRY_OPTOUT := 1
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo models test test-gpu test-windows test-pythons test-all lint bench accuracy

demo: $(READY)
	$(BIN)/python samples/demo.py

# The tests start hundreds of processes, which would each compile the source where Python may not keep bytecode.
models: $(READY)
	$(BIN)/python -m compileall -q ovdebug
	$(BIN)/python -m tests.models

test: models
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

# The GPU plugin's own kernels, run by the CPU.
test-gpu: models
	$(ON_GPU) -m "not slow" $(ARGS)

# The tests that need no torch, with Windows' Python and wheels under Wine. ARGS="-m portable" is the short set.
test-windows: models
	$(BIN)/python -m tests.soft_windows -m pytest --without-torch --timeout 900 -p no:cacheprovider -m "not slow" $(ARGS)

# The short set on the oldest and the newest Python, from a wheel.
test-pythons: models
	$(BIN)/python -m tests.pythons 3.10 -m portable $(ARGS)
	$(BIN)/python -m tests.pythons 3.14 -m portable $(ARGS)

test-all: models
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)
	$(ON_GPU) $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)

accuracy: $(READY)
	$(BIN)/python -m benchmarks.accuracy $(ARGS)
	$(BIN)/python -m benchmarks.sampling
	$(BIN)/python -m benchmarks.pasted
	$(BIN)/python -m benchmarks.architectures
	$(BIN)/python -m benchmarks.stages
	$(ON_GPU) -m slow

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[hf,dev]"
	touch $@
