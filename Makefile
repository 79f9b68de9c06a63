# Every target sets up what it needs: Debian packages, the virtual environment and the build.
SHELL := bash
.SHELLFLAGS := -o pipefail -c
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export CCACHE_BASEDIR := $(CURDIR)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)
# The ranks of the tests, the demo and the benchmarks all run on this machine.
export GLOO_SOCKET_IFNAME := lo

# Packages are installed without bytecode, so Python has to keep what it compiles on first import.
unexport PYTHONDONTWRITEBYTECODE
MAKEFLAGS += --no-print-directory

CXX_FILES := $(shell find include src cmake tests bench examples -name '*.cpp' -o -name '*.h')
PIP_INSTALL := pip install -qq --no-compile

# Many tests only wait, so more of them run side by side than there are cores.
WORKERS ?= 4
PYTEST_IN_PARALLEL := pytest -q --numprocesses $(WORKERS) --dist loadfile
run_cxx_tests = seq 0 5 | GTEST_TOTAL_SHARDS=6 xargs -P6 -I{} env GTEST_SHARD_INDEX={} \
	$(1)/shardkeep_tests --gtest_brief=1

.PHONY: build dist test test-cpp test-python test-frameworks test-all test-oldest test-gpu gpu-kit \
	test-aarch64 test-aarch64-kernels sanitized sanitize lint lint-cpp lint-python docs format \
	test-newest-megatron soak fuzz demo bench bench-kernels clean always

# The tools that compiling needs, so that it can begin while the other packages are installed.
.venv/ready-to-compile: requirements-dev.txt scripts/setup.sh
	scripts/setup.sh build
	@touch $@

# torch first, so that no other package picks a build of it.
.venv/ready: .venv/ready-to-compile
	@echo "Installing Python packages into .venv"
	$(PIP_INSTALL) $$(grep '^torch==' requirements-dev.txt)
	$(PIP_INSTALL) -r requirements-dev.txt
	@touch $@

# The build lists the sources, so it has to run again when one is added, moved or deleted.
build/dev/sources: always
	@mkdir -p $(@D)
	@find src python tests/cpp guides -name __pycache__ -prune -o -type f -print | sort >$@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@

build/dev/ready: .venv/ready build/dev/sources pyproject.toml CMakeLists.txt \
		$(wildcard cmake/* guides/*) $(CXX_FILES)
	@echo "Building (a few minutes the first time)"
	@pip install -q --no-build-isolation --no-deps --no-index --editable . -Cbuild-dir=build/dev \
		-Ccmake.define.SHARDKEEP_TESTS=ON -Ccmake.define.SHARDKEEP_BENCHMARKS=ON \
		-Ccmake.define.SHARDKEEP_WERROR=ON
	@touch $@

build: build/dev/ready

# With the flags and the depth of folder that `build` has, the compiler's cache serves this.
# auditwheel gives the wheel the oldest manylinux tag that is true of it.
DIST ?= dist
dist: .venv/ready
	rm -rf build/wheel
	python -m build -qq --no-isolation --skip-dependency-check --sdist --outdir $(DIST)
	python -m build -qq --no-isolation --skip-dependency-check --wheel --outdir build/wheel \
		-Cbuild-dir=build/wheel -Ccmake.define.SHARDKEEP_WERROR=ON \
		-Ccmake.define.SHARDKEEP_REQUIRE_NOTICES=ON
	auditwheel repair --wheel-dir $(DIST) build/wheel/*.whl

# The quick tests. They need no framework but PyTorch and transformers.
test: build
	@$(MAKE) -j2 --keep-going --assume-old=build test-cpp test-python

test-cpp: build
	$(call run_cxx_tests,build/dev)

test-python: build
	$(PYTEST_IN_PARALLEL) -m 'not heavy and not slow and not newest_megatron'

# DeepSpeed's set-up looks at the torch that is installed.
.venv/ready-with-frameworks: .venv/ready requirements-frameworks.txt
	DS_ACCELERATOR=cpu $(PIP_INSTALL) --no-build-isolation -r requirements-frameworks.txt
	scripts/setup.sh releases
	@touch $@

.venv/ready-with-paddlenlp: .venv/ready-with-frameworks requirements-paddlenlp.txt \
		requirements-auto-trainer.txt
	scripts/setup.sh paddlenlp
	@touch $@

# One real test for each framework.
test-frameworks: build .venv/ready-with-paddlenlp
	pytest -q -m 'smoke and not slow'

# Every test, with every seed, and with a fault at every operation of the C++ sweeps.
test-all: export SHARDKEEP_FULL_SWEEP := 1
test-all: test-cpp .venv/ready-with-paddlenlp
	scripts/setup.sh s3
	$(PYTEST_IN_PARALLEL) -m 'not heavy and not newest_megatron'
	pytest -q -m heavy
	$(MAKE) test-newest-megatron test-aarch64-kernels sanitize
	$(MAKE) sanitize SANITIZE=thread

.venv/megatron/ready: requirements-newest-megatron.txt requirements-dev.txt | .venv/ready-to-compile
	scripts/setup.sh megatron
	@touch $@

# conda-forge's PyTorch needs that environment's libstdc++. Megatron-Bridge's stubs get their own process.
NEWEST_MEGATRON := LD_LIBRARY_PATH=$(CURDIR)/.venv/megatron/lib .venv/megatron/bin/python
BRIDGE_TESTS := tests/python/test_megatron_bridge.py
test-newest-megatron: .venv/megatron/ready
	.venv/megatron/bin/python -m pip install -q --no-build-isolation --no-deps --no-index . \
		-Cbuild-dir=build/megatron -Ccmake.define.SHARDKEEP_WERROR=ON
	$(NEWEST_MEGATRON) -m pytest -q $(filter-out $(BRIDGE_TESTS),$(wildcard tests/python/test_megatron_*.py))
	$(NEWEST_MEGATRON) -m pytest -q $(BRIDGE_TESTS)

# Each framework's tests under the oldest release that _frameworks/versions.py accepts.
OLDEST_TESTS := test-oldest-torch test-oldest-transformers test-oldest-accelerate \
	test-oldest-peft test-oldest-deepspeed test-oldest-lightning
test-oldest: $(OLDEST_TESTS)

.PRECIOUS: .venv/oldest/%/ready
.venv/oldest/%/ready: python/shardkeep/_frameworks/versions.py scripts/setup.sh \
		| build .venv/ready-with-frameworks
	scripts/setup.sh oldest $*
	@touch $@

$(OLDEST_TESTS): test-oldest-%: .venv/oldest/%/ready build
	scripts/test_oldest.sh $* $(ARGS)

# A process that has trained on the CPU beside a GPU can no longer fork ranks that use it.
GPU_TESTS := $(addprefix tests/python/,test_devices.py test_device_checks.py test_gpu_training.py)
test-gpu: build .venv/ready-with-frameworks
	pytest -q $(GPU_TESTS)
	pytest -q -m heavy tests/python/test_paddle_devices.py

# A folder with the tests and benchmarks of the GPU, for a machine with Python 3.12 and no network.
KIT := build/gpu-kit
KIT_PIP := .venv/python3.12/bin/python -m pip
KIT_PACKAGES := accelerate execnet httpcore2 httpx2 huggingface_hub hypothesis kernels lightning \
	lightning-utilities ml_dtypes peft psutil pytest-xdist sortedcontainers tomlkit torchmetrics \
	transformers truststore
gpu-kit: .venv/ready-with-frameworks
	scripts/setup.sh python3.12
	rm -rf $(KIT) && mkdir -p $(KIT)/tests
	$(KIT_PIP) wheel -q --no-deps --no-build-isolation --wheel-dir $(KIT)/wheels . \
		-Cbuild-dir=build/kit-wheel -Ccmake.define.SHARDKEEP_WERROR=ON
	$(KIT_PIP) download -q --no-deps --only-binary :all: --dest $(KIT)/wheels \
		--constraint <(pip freeze --exclude-editable --exclude torch) $(KIT_PACKAGES)
	cp --parents pyproject.toml bench/*.py tests/python/*.py $(KIT)
	sed 's|@GPU_TESTS@|$(GPU_TESTS)|' scripts/gpu_kit.sh >$(KIT)/run && chmod +x $(KIT)/run
	du -sh $(KIT)

# The C++ tests under the sanitizers in SANITIZE, built with no Python. Clang builds them in a
# third of the time that GCC takes.
SANITIZE ?= address,undefined
SANITIZED := build/$(shell tr , - <<<$(SANITIZE))
sanitized: .venv/ready-to-compile
	scripts/setup.sh clang
	cmake -S . -B $(SANITIZED) -G Ninja -DCMAKE_CXX_COMPILER=clang++-22 -DCMAKE_BUILD_TYPE=Sanitize \
		-DCMAKE_CXX_FLAGS='-O0 -gline-tables-only -w' -DSHARDKEEP_TESTS=ON -DSHARDKEEP_LARGE_UNITS=ON \
		-DSHARDKEEP_SANITIZE=$(SANITIZE) >/dev/null
	cmake --build $(SANITIZED) --target shardkeep_tests -- --quiet

sanitize: sanitized
	$(call run_cxx_tests,$(SANITIZED))

# The C++ tests of one target, cross-compiled and run under qemu. Each gets a process of its own:
# qemu's memory grows by gigabytes over the tests that start many threads.
define test_aarch64
	scripts/setup.sh aarch64
	cmake -S . -B build/aarch64 -G Ninja --toolchain cmake/aarch64.cmake -DSHARDKEEP_TESTS=ON \
		-DSHARDKEEP_WERROR=ON >/dev/null
	cmake --build build/aarch64 --target $(1) -- --quiet
	ctest --test-dir build/aarch64 -L $(1) -j$(shell nproc) --no-tests=error --output-on-failure
endef

test-aarch64: .venv/ready-to-compile
	$(call test_aarch64,shardkeep_tests)

test-aarch64-kernels: .venv/ready-to-compile
	$(call test_aarch64,shardkeep_kernel_tests)

lint: lint-cpp lint-python

# The analyzer follows the sources that a unit's one file includes only under this name.
TIDIED := build/UnifiedSource
lint-cpp: .venv/ready-to-compile
	scripts/setup.sh lint
	@echo clang-format
	@clang-format-19 --dry-run --Werror $(CXX_FILES)
	cmake -S . -B $(TIDIED) -G Ninja -DSHARDKEEP_TESTS=ON -DSHARDKEEP_LARGE_UNITS=ON \
		-DSHARDKEEP_BENCHMARKS=ON -DSHARDKEEP_PYTHON=ON -DPython_EXECUTABLE=$(BIN)/python \
		-DSHARDKEEP_FUZZ=ON -Dnanobind_DIR=$$(python -m nanobind --cmake_dir) >/dev/null
	run-clang-tidy-22 -quiet -p $(TIDIED) '^$(CURDIR)/(src|bench|examples|$(TIDIED)/CMakeFiles)/' \
		| { ! grep -A3 -E 'error:|warning:'; }

lint-python: build
	ruff format --check
	ruff check
	lint-imports --no-logo
	mypy

docs: .venv/ready
	mkdocs build --strict --quiet --site-dir build/site

format: .venv/ready
	scripts/setup.sh lint
	@clang-format-19 -i $(CXX_FILES)
	ruff check --fix-only --quiet
	ruff format --quiet

KILLS ?= 1000
soak: build
	python tests/python/soak.py --kills $(KILLS) --processes $(shell nproc)
	python tests/python/soak_nodes.py --kills 300

# Each target in turn. What it has found to be of interest stays for the next run.
FUZZ ?= json pickle zip safetensors manifest guide record folder
FUZZ_SECONDS ?= 120
fuzz: build .venv/ready-with-paddlenlp
	scripts/setup.sh clang
	cmake -S . -B build/fuzz -G Ninja -DCMAKE_CXX_COMPILER=clang++-22 -DCMAKE_BUILD_TYPE=Sanitize \
		-DCMAKE_CXX_FLAGS='-O1 -gline-tables-only' -DSHARDKEEP_FUZZ=ON \
		-DSHARDKEEP_SANITIZE=address,undefined,fuzzer-no-link >/dev/null
	cmake --build build/fuzz --target shardkeep_fuzz -- --quiet
	test -d build/fuzz/corpus/record || { rm -rf build/fuzz/corpus; python tests/fuzz/seeds.py build/fuzz/corpus; }
	for target in $(FUZZ); do \
		SHARDKEEP_PYTHON=/none SHARDKEEP_FUZZ=$$target SHARDKEEP_FUZZ_EXAMPLES=build/fuzz/corpus/examples \
		build/fuzz/shardkeep_fuzz build/fuzz/corpus/$$target -max_total_time=$(FUZZ_SECONDS) \
			-timeout=20 -verbosity=0 -print_final_stats=1 -artifact_prefix=build/fuzz/$$target- \
			|| exit; \
	done

demo: build
	python examples/demo.py

.venv/ready-for-bench: .venv/ready requirements-bench.txt
	pip install -qq -r requirements-bench.txt
	pip install -qq --no-deps dlrover==0.6.1
	@touch $@

bench: build .venv/ready-for-bench .venv/ready-with-frameworks
	python bench/run.py
	python bench/training.py
	python bench/training.py --device cuda
	python bench/device.py
	python bench/remote_device.py
	python bench/overhead.py
	python bench/frozen.py
	python bench/replicated.py
	python bench/trainer.py
	python bench/megatron_save.py
	python bench/export.py
	python bench/hf_export.py
	python bench/hf_start.py
	scripts/setup.sh s3
	python bench/object_store.py
	python bench/scale.py

bench-kernels: build
	build/dev/shardkeep_kernels_bench

clean:
	rm -rf build
