PYTHON ?= python3
BIN := .venv/bin
# A file stays in one process, since its tests share clusters.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
SAMPLES = $$($(BIN)/python -c 'import skimage.data as d; print(d.data_dir)')
SAMPLE_NAMES := chelsea.png coffee.png rocket.jpg motorcycle_left.png
# Through the environment, so that the shell takes any folder name as it is.
export PHOTOS

.PHONY: demo test test-slow test-browser test-hosts soak soak-cluster reference lint benchmark benchmark-cluster benchmark-store benchmark-jobs benchmark-online benchmark-tasks benchmark-simulator benchmark-pilots benchmark-ray benchmark-federation benchmark-peers benchmark-kinds benchmark-collection benchmark-results benchmark-speed benchmark-overheads gpu-check

demo: .venv/installed
	@if [ -n "$$PHOTOS" ]; then $(BIN)/shoal run resnet50 --top-k 3 --limit 1000 -- "$$PHOTOS"; \
	else cd "$(SAMPLES)" && "$(CURDIR)/$(BIN)/shoal" run resnet50 --top-k 3 $(SAMPLE_NAMES); fi

test: .venv/installed
	$(PYTEST) -m 'not slow'

test-slow: .venv/installed
	$(PYTEST) -m slow

# With Chromium.
test-browser: .venv/installed
	$(BIN)/pytest tests/browser

# As root, with curl, iproute2, nftables, openssh-server, munge, slurmctld, slurmd and slurm-client.
test-hosts: .venv/installed
	$(BIN)/pytest tests/hosts

# It installs nothing, so without .venv it uses the packages that PYTHON has.
gpu-check: GPU_PYTHON = $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
gpu-check:
	folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && ln -s "$(CURDIR)" "$$folder/shoal" && \
	export PYTHONPATH="$$folder" SHOAL_CACHE="$$folder/cache" HF_HUB_OFFLINE=1 && \
	$(GPU_PYTHON) -m pytest -n auto --maxprocesses 4 tests/gpu tests/unit/test_engines.py && \
	$(GPU_PYTHON) -m benchmarks.gpu

# For 30 minutes; or, say, make soak SOAK='--seeds 300'.
soak: .venv/installed
	$(BIN)/python -m tests.sim.soak $(SOAK)

# For 30 minutes; or, say, make soak-cluster SOAK='--minutes 5 --seed 1'.
soak-cluster: .venv/installed
	$(BIN)/python -m tests.soak $(SOAK)

reference: .venv/installed
	$(BIN)/python -m tests.support.reference

# mypy sees the source under the name that it installs as, from a folder with one link.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && ln -s "$(CURDIR)" "$$folder/shoal" && \
	cd "$$folder" && "$(CURDIR)/$(BIN)/mypy" --strict --config-file shoal/pyproject.toml \
		--cache-dir shoal/.mypy_cache -p shoal.bus -p shoal.vision -p shoal.actors -p shoal.client -p shoal.cli -p shoal.configs

benchmark: .venv/installed
	$(BIN)/python -m benchmarks.one_machine "$$PHOTOS"

# Or, say, make benchmark-peers PEERS='--only resnet18 --count 500'.
benchmark-peers: .venv/installed
	$(BIN)/python -m benchmarks.peers $(PEERS)

# Or, say, make benchmark-kinds KINDS='--only detr --rounds 1'.
benchmark-kinds: .venv/installed
	$(BIN)/python -m benchmarks.model_kinds $(KINDS)

# Or, say, make benchmark-speed SPEED='--only-avx2 --only vit'.
benchmark-speed: .venv/installed
	$(BIN)/python -m benchmarks.speed $(SPEED)

benchmark-overheads: .venv/installed
	$(BIN)/python -m benchmarks.overheads

benchmark-collection: .venv/installed
	$(BIN)/python -m benchmarks.collection

# With Chromium.
benchmark-results: .venv/installed
	$(BIN)/python -m benchmarks.results

benchmark-cluster: .venv/installed
	$(BIN)/python -m benchmarks.cluster

benchmark-store: .venv/installed
	$(BIN)/python -m benchmarks.store

benchmark-jobs: .venv/installed
	$(BIN)/python -m benchmarks.jobs

benchmark-online: .venv/installed
	$(BIN)/python -m benchmarks.online

benchmark-tasks: .venv/installed
	$(BIN)/python -m benchmarks.tasks

benchmark-simulator: .venv/installed
	$(BIN)/python -m benchmarks.simulator

# With Debian's dataset-fashion-mnist.
benchmark-federation: .venv/installed
	$(BIN)/python -m benchmarks.federation

# As root, with the packages of test-hosts.
benchmark-pilots: .venv/installed
	$(BIN)/python -m benchmarks.pilots

# As root, with iproute2, once `make demo` has fetched ResNet50.
benchmark-ray: .venv/installed
	$(BIN)/python -m benchmarks.on_ray

# pip compiles what it copies, but not a checkout, and not every Python may write there later.
.venv/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15) and "Shoal needs Python 3.11 to 3.14; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	@# The tests use only its validator, which needs none of the model code that it depends on.
	$(BIN)/pip install --quiet --no-deps megadetector
	$(BIN)/python -m compileall -q actors bus cli client vision
	touch $@
