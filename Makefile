# Needs Python 3.11 or newer and a C++ compiler. Every target sets up its own virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
WORKERS ?= 2
BIN = $(abspath $(VENV))/bin
DEMO = build/demo

.PHONY: demo test lint benchmark setup clean

# Build, check, profile and trace a sample. No model is downloaded.
demo: $(VENV)/.installed
	mkdir -p $(DEMO)
	$(BIN)/tc build samples/transformer.py -o $(DEMO)/transformer.tc
	$(BIN)/tc verify samples/transformer.py $(DEMO)/transformer.tc
	$(BIN)/tc run $(DEMO)/transformer.tc --profile
	$(BIN)/tc provenance layers.0.up $(DEMO)/transformer.tc
	$(BIN)/tc report $(DEMO)/transformer.tc -o $(DEMO)/report.html
	$(BIN)/tlparse $(DEMO)/transformer.trace/trace.log --inductor-provenance -o $(DEMO)/tlparse --overwrite --no-browser
	@echo "Open $(DEMO)/report.html or $(DEMO)/tlparse/index.html in a browser."

test: $(VENV)/.installed
	$(BIN)/pytest -n $(WORKERS) --dist loadfile $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m tests.lint_cpp

benchmark: $(VENV)/.installed
	$(BIN)/python -m benchmarks.run $(ARGS)

setup: $(VENV)/.installed

# An environment that already has PyTorch keeps it. A new one gets the release that the tests are run against.
$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip show --quiet torch 2>/dev/null || $(BIN)/python -m pip install --quiet "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable ".[hf,dev]"
	touch $@

clean:
	rm -rf build dist .mypy_cache .pytest_cache .ruff_cache
