# Each target sets up what it needs. PYTHON=python3.12 VENV=.venv-3.12 tries another Python.
PYTHON ?= python3
VENV ?= .venv
PEERS ?= .venv-peers
BIN := $(VENV)/bin

.PHONY: quickstart test lint install golden benchmark

quickstart: install
	$(BIN)/catto quickstart --output_dir=runs/quickstart

test: install
	$(BIN)/pytest -n 2 --dist=loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install $(PEERS)/installed
	$(BIN)/python benchmarks/speed.py --peer_python=$(PEERS)/bin/python $(ARGS)

golden: $(PEERS)/installed
	$(PEERS)/bin/python tests/golden/write.py

install: $(VENV)/installed

$(VENV)/installed: setup.py constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: name one with PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# PyTorch and TRL, for the benchmark and the golden files. The product needs neither.
$(PEERS)/installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet -r $<
	touch $@
