# make run             runs, times and checks one expert layer; ARGS="MODEL --layer 12" is passed on
# make bench           runs the benchmark; ARGS as above
# make doctor          tests every engine of this machine, and prints a report for a bug
# make test            runs the C++ and the Python tests, on every core
# make test-gpu        runs the tests that need a GPU, then some under each tool of compute-sanitizer
# make test-sanitized  runs the host code's C++ tests under ASan and UBSan; ARGS go to ctest
# make test-arm        compiles the host code for aarch64, and runs its C++ tests under qemu; ARGS go to ctest
# make test-vllm       installs vLLM (9 GB) in build/vllm, and tests the plugin in its engine; ARGS go to pytest
# make test-sglang     installs SGLang in build/sglang, and tests that plugin in its engine on the CPU; ARGS as above
# make lint            runs clang-format, clang-tidy, ruff and mypy
# make lint-sass       checks the machine code of a build with MOESAIC_CUDA_ARCHITECTURES=all
# make wheel           puts one wheel for all GPU architectures in dist/
# make clean           removes all that the others made
#
# Each sets up what it needs in .venv and build/. The machine must have Python 3.10 or later and a C++20
# compiler, and for a GPU, nvcc.

PYTHON ?= python3
# native is this machine's GPU, or none if it has none.
MOESAIC_CUDA_ARCHITECTURES ?= native
# A card that a Hopper GPU is to stand in for, such as rtx-4090: see docs/testing.md.
MOESAIC_EMULATE ?=
MOESAIC_EMULATE_BLOCK_SCALED ?= OFF
MOESAIC_FOR_RACECHECK ?= OFF
export MOESAIC_CUDA_ARCHITECTURES MOESAIC_EMULATE MOESAIC_EMULATE_BLOCK_SCALED MOESAIC_FOR_RACECHECK

VENV := .venv
BUILD := build/$(if $(filter ON,$(MOESAIC_FOR_RACECHECK)),racecheck,make)
SANITIZED_BUILD := build/sanitized
ARM_BUILD := build/arm
WHEEL_BUILD := build/wheel
VLLM_BUILD := build/vllm
SGLANG_BUILD := build/sglang
ENGINES_WHEEL := build/engines-wheel
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
export PATH := $(CURDIR)/$(BIN):$(PATH)

# Tests run side by side, so OpenMP's threads must not spin while they wait. Bytecode is kept whatever the caller
# prefers, since many tests start a process that imports torch.
CTEST := OMP_WAIT_POLICY=passive $(BIN)/ctest --parallel $$(OMP_NUM_THREADS= nproc) --output-on-failure --no-tests=error
PYTEST := OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses=auto --dist=worksteal

NATIVE_SOURCES := CMakeLists.txt $(shell find cmake include src tests/cpp)
CXX_FILES := $(shell find examples include src tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

# The package is built either with its C++ tests or without. A stamp's name says how it was last built.
SETTINGS := $(MOESAIC_CUDA_ARCHITECTURES) $(MOESAIC_EMULATE) $(MOESAIC_EMULATE_BLOCK_SCALED) $(MOESAIC_FOR_RACECHECK)
STAMP := $(VENV)/.built-$(shell printf %s '$(SETTINGS)' | tr -c '[:alnum:]' _)
WITH_TESTS := $(STAMP)-tests-ON
PACKAGE := $(or $(wildcard $(WITH_TESTS)),$(STAMP)-tests-OFF)

.PHONY: run bench doctor package test test-gpu racecheck test-sanitized test-arm engines-wheel test-vllm test-sglang
.PHONY: lint lint-sass wheel clean
.NOTPARALLEL:
# Or make would try to build the folder src/cuda/layer from a newer src/cuda/layer.cpp.
.SUFFIXES:

run bench doctor: $(PACKAGE)
	$(BIN)/moesaic $@ $(ARGS)

package: $(PACKAGE)

test: $(WITH_TESTS) $(VENV)/.extra-test
	$(CTEST) --test-dir $(BUILD)
	$(PYTEST) tests/python

# racecheck has a build of its own, which is slower. The usual one is put back whatever it finds.
test-gpu: $(PACKAGE) $(VENV)/.extra-test
	@$(BIN)/python -c 'import moesaic, sys; sys.exit(moesaic._native.why_no_gpu())'
	$(PYTEST) tests/python -m gpu
	tools/sanitize.sh memcheck synccheck initcheck
	$(MAKE) racecheck MOESAIC_FOR_RACECHECK=ON; status=$$?; $(MAKE) package && exit $$status

racecheck: $(PACKAGE)
	tools/sanitize.sh racecheck

test-sanitized: $(VENV)/.tools
	$(BIN)/cmake -S . -B $(SANITIZED_BUILD) -G Ninja -DMOESAIC_CUDA_ARCHITECTURES=none -DMOESAIC_BUILD_TESTS=ON \
	  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all'
	$(BIN)/cmake --build $(SANITIZED_BUILD)
	$(CTEST) --test-dir $(SANITIZED_BUILD) $(ARGS)

test-arm: $(VENV)/.tools
	@for program in aarch64-linux-gnu-g++ qemu-aarch64; do command -v $$program >/dev/null || \
	  { echo "There is no $$program. On Debian, install g++-aarch64-linux-gnu and qemu-user." >&2; exit 1; }; done
	$(BIN)/cmake -S . -B $(ARM_BUILD) -G Ninja --toolchain cmake/aarch64-linux-gnu.cmake -Wno-deprecated \
	  -DMOESAIC_CUDA_ARCHITECTURES=none -DMOESAIC_BUILD_TESTS=ON $(CMAKE_ARGS)
	$(BIN)/cmake --build $(ARM_BUILD)
	$(CTEST) --test-dir $(ARM_BUILD) $(ARGS)

# Each engine pins torch and tvm-ffi, so it has an environment of its own. The wheel reuses the package's build.
engines-wheel: $(PACKAGE)
	rm -rf $(ENGINES_WHEEL)
	$(BIN)/python -m pip wheel --disable-pip-version-check --no-deps --no-build-isolation \
	  --wheel-dir $(ENGINES_WHEEL) . --config-settings=build-dir=$(BUILD)

# Bytecode is kept whatever the caller prefers, since it halves the time that each process takes to import an engine.
test-vllm: engines-wheel $(VLLM_BUILD)/venv/pyvenv.cfg
	$(BIN)/uv pip install --quiet --python $(VLLM_BUILD)/venv --reinstall-package moesaic \
	  "$$(echo $(ENGINES_WHEEL)/*.whl)[peers,plot,vllm]" pytest
	PYTHONDONTWRITEBYTECODE= $(VLLM_BUILD)/venv/bin/python -m pytest tests/vllm $(ARGS)

test-sglang: engines-wheel $(SGLANG_BUILD)/venv/pyvenv.cfg
	$(BIN)/uv pip install --quiet --python $(SGLANG_BUILD)/venv --reinstall-package moesaic \
	  $(ENGINES_WHEEL)/*.whl --requirement tests/sglang/requirements.txt
	$(BIN)/uv pip install --quiet --python $(SGLANG_BUILD)/venv --no-deps 'sglang==1.0.*'
	PYTHONDONTWRITEBYTECODE= $(SGLANG_BUILD)/venv/bin/python -m pytest tests/sglang $(ARGS)

lint: $(WITH_TESTS) $(VENV)/.extra-lint
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/python tools/clang_tidy.py $(BUILD)

lint-sass: $(PACKAGE) $(VENV)/.extra-machine-code
	$(BIN)/python tools/check_machine_code.py $(BUILD)/libmoesaic_ffi.so

# auditwheel finds the manylinux tag, and must copy nothing in. tvm-ffi's library comes with its package, and
# an OpenMP of our own would be a second pool of threads, deaf to torch.set_num_threads.
wheel: $(VENV)/.wheel-tools
	rm -rf $(WHEEL_BUILD)/plain $(WHEEL_BUILD)/tagged $(WHEEL_BUILD)/cmake/CMakeCache.txt dist/moesaic-*.whl
	MOESAIC_CUDA_ARCHITECTURES=all $(BIN)/python -m pip wheel --disable-pip-version-check --verbose --no-deps \
	  --no-build-isolation --wheel-dir $(WHEEL_BUILD)/plain . --config-settings=build-dir=$(WHEEL_BUILD)/cmake \
	  --config-settings=cmake.define.MOESAIC_REQUIRE_ALL_ARCHITECTURES=ON
	$(BIN)/auditwheel repair --exclude libtvm_ffi.so --exclude libgomp.so.1 \
	  --wheel-dir $(WHEEL_BUILD)/tagged $(WHEEL_BUILD)/plain/*.whl
	$(BIN)/python tools/check_wheel.py $(WHEEL_BUILD)/tagged/*.whl
	mkdir -p dist
	mv $(WHEEL_BUILD)/tagged/*.whl dist

clean:
	rm -rf $(VENV) build/make build/racecheck $(SANITIZED_BUILD) $(ARM_BUILD) $(WHEEL_BUILD) dist
	rm -rf $(VLLM_BUILD) $(SGLANG_BUILD) $(ENGINES_WHEEL)

$(VENV)/.tools:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
	  { echo "$(PYTHON) is not Python 3.10 or later. Name one that is: make PYTHON=python3.12" >&2; exit 1; }
	@command -v $(firstword $(CXX)) >/dev/null || \
	  { echo "There is no $(CXX). Install a C++20 compiler, or name one: make CXX=clang++" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) cmake ninja tomli
	@touch $@

# Prints the list at a place in pyproject.toml, one requirement to a line.
requirements = $(BIN)/python -c 'import tomli; print(*tomli.load(open("pyproject.toml", "rb"))$(1), sep="\n")'

# The build's own requirements stay installed, so that their paths last and a rebuild is incremental.
$(VENV)/.requirements: pyproject.toml $(VENV)/.tools
	$(call requirements,["build-system"]["requires"]) > $@.txt
	$(call requirements,["project"]["dependencies"]) >> $@.txt
	$(PIP_INSTALL) --requirement $@.txt
	@touch $@

$(VENV)/.extra-%: $(VENV)/.requirements
	$(call requirements,["project"]["optional-dependencies"]["$*"]) > $@.txt
	$(PIP_INSTALL) --requirement $@.txt
	@touch $@

# uv, because pip takes minutes over vLLM's two hundred packages.
$(VLLM_BUILD)/venv/pyvenv.cfg $(SGLANG_BUILD)/venv/pyvenv.cfg: $(VENV)/.tools
	$(PIP_INSTALL) uv
	$(BIN)/uv venv --clear --python $(BIN)/python $(@D)

# A wheel is built without torch.
$(VENV)/.wheel-tools: pyproject.toml $(VENV)/.tools
	$(call requirements,["build-system"]["requires"]) > $@.txt
	$(call requirements,["project"]["optional-dependencies"]["wheel"]) >> $@.txt
	$(PIP_INSTALL) --requirement $@.txt
	@touch $@

$(STAMP)-tests-%: $(VENV)/.requirements $(NATIVE_SOURCES)
	@rm -f $(VENV)/.built-*
	$(PIP_INSTALL) --verbose --no-deps --no-build-isolation --editable . \
	  --config-settings=build-dir=$(BUILD) --config-settings=cmake.define.MOESAIC_BUILD_TESTS=$*
	@touch $@
