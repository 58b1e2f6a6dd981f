PYTHON ?= python3
BIN := .venv/bin
# Most installed files are never imported, so each is compiled when it first is.
INSTALL := $(BIN)/pip install --quiet --no-compile
PYTEST := $(BIN)/pytest -q -n auto --dist worksteal
# For the tests that are not about numbers, most of whose time would go to optimising tiny programs.
HURRIED := --xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-install lint docs benchmark benchmark-pytorch benchmark-wire benchmark-deployment benchmark-protections benchmark-aggregators benchmark-privacy benchmark-tables benchmark-study benchmark-trees benchmark-ray benchmark-scale fuzz partition

demo: .venv/examples
	$(BIN)/covey simulate src/covey/examples/digits.py --out runs/digits

test: .venv/installed
	$(PYTEST) -m numerical
	XLA_FLAGS="$(HURRIED)" $(PYTEST) -m "not numerical"

test-all: .venv/scale
	$(PYTEST) --all

test-install: .venv/installed
	$(BIN)/python tests/install.py $(or $(PYTHONS),python3.11 python3.13)

lint: .venv/installed docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/mkdocs build --strict

benchmark: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/simulator/run.py --peers .venv-peers/bin/python $(ARGS)
	$(BIN)/python benchmarks/simulator/first_round.py

benchmark-pytorch: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/simulator/run_pytorch.py --peers .venv-peers/bin/python $(ARGS)

benchmark-wire: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/wire.py .venv-peers/bin/python
	$(BIN)/python benchmarks/checkpoints.py

benchmark-deployment: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/deployment/run.py --peers .venv-peers/bin/python $(ARGS)

benchmark-protections: .venv/installed
	$(BIN)/python benchmarks/deployment/protections.py $(ARGS)

benchmark-aggregators: .venv/installed
	$(BIN)/python benchmarks/aggregators/speed.py
	$(BIN)/python benchmarks/aggregators/accuracy.py --plot docs/compression.svg $(ARGS)

benchmark-privacy: .venv/installed .venv-peers/installed
	$(BIN)/python benchmarks/privacy/run.py --peers .venv-peers/bin/python $(ARGS)
	$(BIN)/python benchmarks/privacy/dp_sgd.py --peers .venv-peers/bin/python

benchmark-tables: .venv/installed
	$(BIN)/python benchmarks/tables.py $(ARGS)

benchmark-study: .venv/installed
	$(BIN)/python benchmarks/study.py $(ARGS)

benchmark-trees: .venv/installed
	$(BIN)/python benchmarks/trees.py $(ARGS)

benchmark-ray: .venv/scale .venv-peers/installed
	$(BIN)/python benchmarks/simulator/run_ray.py --peers .venv-peers/bin/python $(ARGS)

benchmark-scale: .venv/installed
	$(BIN)/python benchmarks/scale/population.py
	$(BIN)/python benchmarks/scale/uneven.py
	$(BIN)/python benchmarks/scale/memory.py
	$(BIN)/python benchmarks/scale/growth.py
	$(BIN)/python benchmarks/scale/large_model.py

partition: .venv/installed
	$(BIN)/python tests/partition.py

fuzz: .venv/installed
	$(INSTALL) atheris
	for target in message header flare type; do \
	  $(BIN)/python tests/fuzz.py $$target -max_total_time=$(or $(SECONDS_EACH),60) || exit; done

.venv/examples: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[examples]"
	touch $@

.venv/installed: .venv/examples
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --no-deps flwr==1.42.0 grpcio-health-checking==1.81.1
	touch $@

.venv/scale: .venv/installed
	$(INSTALL) --editable ".[ray]" peft transformers
	$(INSTALL) --no-deps --upgrade --target .venv/torchvision torchvision==0.28.0
	touch $@

.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement $<
	touch $@
