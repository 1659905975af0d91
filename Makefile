PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PIP = $(BIN)/python -m pip install --quiet
OLDEST_PYTHON ?= python3.10
OLDEST_VENV ?= build/oldest
# Hundreds of tests start a Python, so bytecode is cached. The workers would fight over torch's threads.
PYTEST = env -u PYTHONDONTWRITEBYTECODE OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q
KERNELS = setup.py $(wildcard gradtool/engines/c/*)

.PHONY: demo check test lint test-gpu test-slurm test-stacks test-oldest fuzz bench clean

# diagnose exits 1 on a dead run.
demo: $(VENV)/.installed
	$(BIN)/gradtool diagnose sample_checkpoints/hot_finetune/trainer_state.json; test $$? = 1
	$(BIN)/gradtool norm sample_checkpoints/healthy_bf16.safetensors --p 2 --p inf --top 5

check: lint
	$(PYTEST) -n 2 --dist loadfile @tests/slow.txt

test: lint
	$(PYTEST) -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pinned torch may be a CPU build, so this uses the Python that has your CUDA torch.
test-gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'this torch sees no GPU')"
	$(PYTHON) setup.py --quiet build_ext --inplace
	PYTHONPATH="$(CURDIR):$$PYTHONPATH" $(PYTHON) -m pytest -q -m cuda tests/engines tests/cli tests/dumps tests/execution tests/formats tests/ops tests/recorder tests/runs tests/training
	$(PYTHON) -m benchmarks.cuda
	$(PYTHON) -m benchmarks.overhead gpt2-cuda

test-slurm: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m slurm tests/slurm

test-stacks: build/stacks/.installed
	PYTHONPATH="$(CURDIR)/build/stacks/site-packages" $(PYTEST) -m stacks tests/recorder tests/runs

test-oldest: $(OLDEST_VENV)/.dev
	$(OLDEST_VENV)/bin/python -m pytest -q $(TESTS)

# On a copy of the package, whose kernels are built with ASan and UBSan. ASan must find libstdc++ at its start,
# or the first exception in torch ends the run.
FUZZ_SECONDS ?= 300
SANITIZE = -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
fuzz: $(VENV)/.dev
	rm -rf build/fuzz && mkdir -p build/fuzz && cp -r gradtool tests setup.py pyproject.toml README.md build/fuzz
	cd build/fuzz && CFLAGS="$(SANITIZE) -g" LDFLAGS="$(SANITIZE)" \
		$(abspath $(BIN))/python setup.py --quiet build_ext --inplace --force
	cd build/fuzz && LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) libstdc++.so.6" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		$(abspath $(BIN))/python -m tests.formats.long_fuzz $(FUZZ_SECONDS)

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.logs
	$(BIN)/python -m benchmarks.sweep
	$(BIN)/python -m benchmarks.long_run
	$(BIN)/python -m benchmarks.live_tensors
	$(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.audit_cost

clean:
	rm -rf $(VENV) build dist *.egg-info gradtool/engines/*.so

$(VENV)/.installed: pyproject.toml $(KERNELS)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	$(BIN)/python -m compileall -q gradtool
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(PIP) --editable ".[dev]"
	touch $@

# Kept out of the environment, where the Trainer would import DeepSpeed in every other test.
build/stacks/.installed: $(VENV)/.dev
	DS_ACCELERATOR=cpu $(PIP) --upgrade --no-deps --target $(@D)/site-packages deepspeed==0.20.4 megatron-core==0.16.1 \
		einops hjson msgpack ninja psutil py-cpuinfo
	touch $@

# Each "name>=version" of pyproject.toml becomes a pin. Of two for one name, the higher counts.
$(OLDEST_VENV)/.dev: pyproject.toml $(KERNELS)
	test -x $(@D)/bin/python || $(OLDEST_PYTHON) -m venv $(@D)
	grep -oE '"[a-z0-9_-]+(\[[a-z]+\])?>=[0-9.]+' pyproject.toml | sed -E 's/"|\[.*\]//g; s/>=/==/' \
		| sort -rV | awk -F= '!seen[$$1]++' > $(@D)/floors.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/floors.txt --editable ".[dev,remote]"
	touch $@
