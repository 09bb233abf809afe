# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
# The torch to develop against. The package itself takes any from 2.3 on.
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
CORE := $(wildcard csrc/*.h csrc/*/*)
CPP := $(CORE) tests/simulated_driver/driver.cpp
GPUS = $(shell $(BIN)/python -c "import torch; print(torch.cuda.device_count())")

.PHONY: demo test lint format benchmark scoreboard scale picture

demo: $(VENV)/.installed
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node $(patsubst 0,2,$(GPUS)) examples/byte_transformer.py

test: $(VENV)/.test-tools
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: $(VENV)/.lint-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(VENV)/.lint-tools
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

benchmark: $(VENV)/.installed
	$(BIN)/python benchmarks/overhead.py

scoreboard: $(VENV)/.installed
	$(BIN)/python benchmarks/diagnosis.py

scale: $(VENV)/.installed
	$(BIN)/python benchmarks/scale.py

picture: $(VENV)/.test-tools
	PYTHONPATH=examples $(BIN)/python docs/picture.py

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	touch $@

$(VENV)/.installed: $(VENV)/.torch pyproject.toml setup.py CMakeLists.txt $(CORE)
	$(BIN)/pip install --quiet --editable ".[report]"
	touch $@

$(VENV)/.%-tools: requirements/%.txt $(VENV)/.installed
	$(BIN)/pip install --quiet --requirement $<
	touch $@
