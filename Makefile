# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
# The torch to develop against. The package itself takes any from 2.3 on.
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
CORE := $(wildcard csrc/*.h csrc/*.cpp csrc/*/*)
CPP := $(CORE) benchmarks/simulator/driver.cpp
WITH_OLDEST := $(patsubst %,tests/test_%.py,phases step_parts hook_orders logging lifecycle ranks)
WITH_OLDEST += -k 'not (three and ranks) and not nodes'
GPUS = $(shell $(BIN)/python -c "import torch; print(torch.cuda.device_count())")

# `make gpu` has no network to install with, so it takes a Python that has torch as it is.
HAS_TORCH := $(shell $(PYTHON) -c "import importlib.util as it; it.find_spec('torch') and print(1)")
RESULTS ?= build/gpu-results.md

# `make wheels` fetches what the machine of `make gpu` lacks, for that machine's Python.
FOR ?= 3.12
ARCH ?= x86_64
MISSING ?= msgspec
PLATFORMS = manylinux2014 $(addprefix manylinux_2_,17 24 27 28)

.PHONY: demo gpu wheels test test-slow test-oldest lint format wheel benchmark scoreboard real-jobs scale picture

demo: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node $(patsubst 0,2,$(GPUS)) examples/byte_transformer.py

gpu: $(if $(HAS_TORCH),,$(VENV)/.test-tools)
	$(if $(HAS_TORCH),$(PYTHON),$(BIN)/python) benchmarks/on_gpu.py $(RESULTS) $(ONLY:%=--only=%)

wheels:
	$(PYTHON) -m pip download --no-deps --only-binary=:all: --python-version $(FOR) \
		$(PLATFORMS:%=--platform %_$(ARCH)) --dest wheels $(MISSING)

test: $(VENV)/.test-tools
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not slow'

test-slow: $(VENV)/.test-tools
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow

# All that listens to a Trainer, under the oldest Lightning, which comes first on the path.
test-oldest: $(VENV)/.test-tools $(VENV)/oldest
	PYTHONPATH=$(abspath $(VENV)/oldest) $(BIN)/pytest --numprocesses 2 --dist loadgroup $(WITH_OLDEST)

lint: $(VENV)/.lint-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(VENV)/.lint-tools
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

wheel: $(VENV)/.test-tools
	rm -rf build dist
	$(BIN)/python -m build --outdir build
	PATH=$(abspath $(BIN)):$$PATH auditwheel repair --wheel-dir dist build/*.whl
	mv build/*.tar.gz dist
	$(BIN)/auditwheel show dist/*.whl
	$(BIN)/twine check --strict dist/*

benchmark: $(VENV)/.benchmark-ready
	$(BIN)/python benchmarks/overhead.py

scoreboard: $(VENV)/.installed
	$(BIN)/python benchmarks/diagnosis.py

real-jobs: $(VENV)/.benchmark-ready
	$(BIN)/python benchmarks/real_jobs.py

scale: $(VENV)/.installed
	$(BIN)/python benchmarks/scale.py

picture: $(VENV)/.test-tools
	PYTHONPATH=examples $(BIN)/python docs/picture.py

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH:%='%')
	touch $@

$(VENV)/.installed: $(VENV)/.torch pyproject.toml setup.py CMakeLists.txt $(CORE)
	$(BIN)/pip install --quiet --editable ".[report]"
	touch $@

$(VENV)/oldest: requirements/oldest.txt $(VENV)/.torch
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ --requirement $<

# PyPI's torchvision does not load beside every build of torch, and then Lightning does not either.
$(VENV)/.benchmark-ready: $(VENV)/.benchmark-tools
	$(BIN)/python -c "import torchvision" 2>/dev/null || $(BIN)/pip uninstall --yes torchvision
	touch $@

$(VENV)/.%-tools: requirements/%.txt $(VENV)/.installed
	$(BIN)/pip install --quiet $(TORCH:%='%') --requirement $<
	touch $@
