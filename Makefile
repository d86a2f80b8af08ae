PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet
KERNEL_SOURCES := $(wildcard $(addprefix streamrec/_kernel/_compiled/,*.pyx *.pxd intrinsics/*))
FUZZ_SECONDS ?= 150

.PHONY: help demo test lint format everything bench bench-all bench-peers soak fuzz sanitize test-arm \
	test-installs api protos clean

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.* ## /\1\t/p' Makefile | expand -t 16

$(VENV)/.made:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	touch $@

$(VENV)/.package: $(VENV)/.made pyproject.toml $(KERNEL_SOURCES)
	$(INSTALL) --editable '.[all]'
	touch $@

$(VENV)/.group-%: $(VENV)/.made pyproject.toml
	$(INSTALL) --group $*
	touch $@

.PRECIOUS: $(VENV)/.group-%
TESTING := $(VENV)/.package $(VENV)/.group-test
BENCHING := $(TESTING) $(VENV)/.group-oracle $(VENV)/.group-bench
EVERYTHING := $(BENCHING) $(VENV)/.group-training $(VENV)/.group-lint $(VENV)/.group-build $(VENV)/.group-docs

demo: $(VENV)/.package $(VENV)/.group-examples ## Write a few gzip shards, and stream them into safetensors
	$(BIN)/python examples/demo.py

# The tests start many interpreters, which would each compile the package if they could not keep bytecode.
test: $(TESTING) ## Run the tests in parallel; those that need an optional part skip
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses auto --dist loadgroup $(PYTEST_ARGS)

everything: $(EVERYTHING) ## Install the optional parts too: TensorFlow, PyTorch, JAX, Ray and the linters

lint: $(EVERYTHING) ## ruff and mypy
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: $(VENV)/.group-lint ## Format the code
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: $(BENCHING) ## The six workloads against tf.data, then memory, latency and scaling
	$(BIN)/python -m bench
	$(BIN)/python -m bench.resources

bench-all: bench $(EVERYTHING) ## Every benchmark but the other peers
	$(BIN)/python -m bench.settings
	$(BIN)/python -m bench.general
	$(BIN)/python -m bench.checkpoint
	$(BIN)/python -m bench.training
	$(BIN)/python -m bench.datasets
	$(BIN)/python -m bench.shuffle_quality
	$(BIN)/python -m bench.following
	$(BIN)/python -m bench.ledger
	$(BIN)/python -m bench.dead_letters
	$(BIN)/python -m bench.remote
	$(BIN)/python -m bench.delta
	$(BIN)/python -m bench.tables
	$(BIN)/python -m bench.tfds
	$(BIN)/python -m bench.protobuf
	$(BIN)/python -m bench.images

bench-peers: $(BENCHING) ## DALI, tfx-bsl and tfrecord, each in an environment of its own
	$(BIN)/python -m bench.peers
	$(BIN)/python -m bench.chart

soak: $(TESTING) ## Kill running ingests 1,000 times, and account for every record
	$(BIN)/python -m tests.soak

fuzz: $(TESTING) $(VENV)/.group-build $(VENV)/.group-fuzz ## Fuzz each parser for FUZZ_SECONDS
	for target in $(basename $(notdir $(filter-out tests/fuzz/_% tests/fuzz/test_%,$(wildcard tests/fuzz/*.py)))); do \
		$(BIN)/python -m tests.fuzz $$target $(FUZZ_SECONDS) || exit 1; \
	done

sanitize: $(TESTING) $(VENV)/.group-build ## The kernel's tests under AddressSanitizer and UBSan
	$(BIN)/python -m tests.kernel.sanitize

test-arm: $(TESTING) ## The kernel's C on aarch64, under QEMU
	$(BIN)/python -m tests.kernel.aarch64

test-installs: $(VENV)/.group-build ## Install from a wheel, the sdist and git, with and without extras
	$(BIN)/python -m tests.installs $(PYTHONS)

# pdoc only warns of a module or name that it cannot load. An annotation that it cannot resolve is shown as text.
api: $(VENV)/.package $(VENV)/.group-training $(VENV)/.group-docs ## Build the API reference in build/api
	rm -rf build/api
	$(BIN)/python -W error::UserWarning -W 'ignore:Error parsing type annotation' -m pdoc \
		--docformat google --no-show-source --output-directory build/api \
		streamrec $(addprefix streamrec.,torch grain ray testing)

protos: $(VENV)/.package $(VENV)/.group-oracle ## Rebuild the descriptor set after a change in protos/
	$(BIN)/python protos/generate.py

clean: ## Remove the environment, builds and benchmark data
	rm -rf $(VENV) .cache build dist *.egg-info
	find streamrec -name '*.so' -delete
