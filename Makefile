# Each target sets up what it needs. PYTHON=python3.12 VENV=.venv-3.12 tries another Python.
PYTHON ?= python3
NEWER_PYTHON ?= python3.12
VENV ?= .venv
PEERS ?= .venv-peers
BIN := $(VENV)/bin

.PHONY: quickstart test test-slow lint plan plans install golden check-exports benchmark benchmark-calibration benchmark-generation benchmark-scoring

quickstart: install
	$(BIN)/catto quickstart --output_dir=runs/quickstart

test: install
	$(BIN)/pytest -n 2 --dist=worksteal -m 'not slow'

test-slow: install
	$(BIN)/pytest -n 2 --dist=worksteal -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck -x launch/*.sh study/run.sh study/pairs/run.sh .ci/run

# Each compiler gets an environment of its own: beside it, every JAX program would look for a device.
COMPILER := $(if $(shell echo '$(ARGS)' | grep -Ei 'topology[= ][ah][0-9]'),cuda12,tpu)

plan: $(VENV)-plan-$(COMPILER)/installed
	$(VENV)-plan-$(COMPILER)/bin/catto plan $(ARGS)

plans: $(VENV)-plan-cuda12/installed
	$(VENV)-plan-cuda12/bin/python benchmarks/plans.py

$(VENV)-plan-%/installed: setup.py constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -c constraints.txt -e . 'jax[$*]'
	touch $@

benchmark: install $(PEERS)/installed $(PEERS)-tunix/installed
	$(BIN)/python benchmarks/speed.py --peer_python=$(PEERS)/bin/python \
		--tunix_python=$(PEERS)-tunix/bin/python $(ARGS)

$(PEERS)-tunix/installed: benchmarks/tunix.txt
	$(NEWER_PYTHON) -m venv $(PEERS)-tunix
	$(PEERS)-tunix/bin/pip install --quiet -r $<
	touch $@

benchmark-calibration: install $(PEERS)/installed
	$(BIN)/python benchmarks/calibration.py --peer_python=$(PEERS)/bin/python $(ARGS)

benchmark-generation: install $(PEERS)/installed
	$(PEERS)/bin/pip install --quiet --no-deps lm-polygraph==0.7.0
	$(BIN)/python benchmarks/generation.py --peer_python=$(PEERS)/bin/python $(ARGS)

benchmark-scoring: install $(PEERS)/installed
	$(BIN)/python benchmarks/scoring.py --peer_python=$(PEERS)/bin/python $(ARGS)

# transformers 4 goes in a folder that is put before the peers' own, which saves a second PyTorch.
check-exports: install $(PEERS)/installed
	$(PEERS)/bin/pip install --quiet --upgrade --target $(PEERS)/transformers4 transformers==4.57.6
	$(BIN)/python tests/golden/write_exports.py $(PEERS)/bin/python $(PEERS)/transformers4
	$(BIN)/python tests/golden/check_folded.py $(PEERS)/bin/python
	$(BIN)/python tests/golden/check_granite.py $(PEERS)/bin/python

# dirichletcal needs Python 3.12 or later, so it gets an environment of its own.
golden: install $(PEERS)/installed
	$(PEERS)/bin/python tests/golden/write.py
	$(PEERS)/bin/python tests/golden/write_generation.py
	$(PEERS)/bin/python tests/golden/write_statistics.py
	$(PEERS)/bin/pip install --quiet --no-deps lm-polygraph==0.7.0
	$(PEERS)/bin/python tests/golden/write_confidence.py
	$(PEERS)/bin/python tests/golden/write_calibration.py scikit-learn netcal relplot torchmetrics
	$(BIN)/python tests/golden/write_shipping.py $(PEERS)/bin/python
	$(PEERS)/bin/python tests/golden/write_lm_eval.py
	$(NEWER_PYTHON) -m venv $(PEERS)-dirichlet
	$(PEERS)-dirichlet/bin/pip install --quiet dirichletcal==0.5.3
	$(PEERS)-dirichlet/bin/python tests/golden/write_calibration.py dirichletcal

install: $(VENV)/installed

$(VENV)/installed: setup.py constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: name one with PYTHON=")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

# PyTorch, TRL and others, for the benchmarks and the golden files. The product needs none.
$(PEERS)/installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet -r $<
	touch $@
