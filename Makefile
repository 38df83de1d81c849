# Everything goes into dist, $(VENV), $(BUILD), $(TOOLCHAIN) and $(VLLM_VENV). See docs/building.md.
PYTHON ?= python3
VENV ?= .venv
MACHINE := $(shell uname -m)

ifneq ($(filter wheel test-install test-vllm,$(MAKECMDGOALS)),)
HARKEN_MANYLINUX := ON
endif
# A wheel for other machines has a compiler of its own, and so objects of its own. TOOLCHAIN= takes the system's.
ifeq ($(HARKEN_MANYLINUX),ON)
BUILD ?= build/wheel
TOOLCHAIN ?= build/toolchain
AUDITWHEEL_PLAT ?= manylinux_2_28_$(MACHINE)
ifneq ($(TOOLCHAIN),)
TRIPLE := $(MACHINE)-conda-linux-gnu
CROSS := $(abspath $(TOOLCHAIN))/bin/$(TRIPLE)
COMPILER := $(TOOLCHAIN)/ready
WITH_COMPILER := CC=$(CROSS)-gcc CXX=$(CROSS)-g++ CUDAHOSTCXX=$(CROSS)-g++ GTest_ROOT=$(abspath $(TOOLCHAIN)) \
	CMAKE_LIBRARY_PATH=$(abspath $(TOOLCHAIN))/$(TRIPLE)/sysroot/usr/lib64 \
	CMAKE_ARGS="$$CMAKE_ARGS -DCMAKE_EXE_LINKER_FLAGS=-Wl,-rpath-link,$(abspath $(TOOLCHAIN))/lib"
endif
endif

BUILD ?= build/main
VLLM_VENV ?= build/vllm
CLANG_TIDY ?= clang-tidy
BIN := $(VENV)/bin

# Passed even when empty, so that $(BUILD) does not remember an earlier run's.
OPTIONS := HARKEN_PROVIDERS HARKEN_VENDOR HARKEN_VENDOR_ROOT HARKEN_ARCHS HARKEN_SMOKE HARKEN_WERROR HARKEN_TESTS \
	HARKEN_MANYLINUX
# Without isolation the tools stay where they are, and a second build compiles only what changed.
BUILT_HERE = --no-build-isolation --config-settings=build-dir=$(BUILD) \
	$(foreach option,$(OPTIONS),--config-settings='cmake.define.$(option)=$($(option))')
INSTALL = $(WITH_COMPILER) $(BIN)/pip install $(BUILT_HERE)
sources = $(shell git ls-files --cached --others --exclude-standard $(1))

CMAKE = $(BIN)/cmake -G Ninja -DCMAKE_MAKE_PROGRAM=$(abspath $(BIN))/ninja
# $(call host_tests,FOLDER,CMAKE_OPTIONS) builds and runs the C++ tests without CUDA or Python.
host_tests = $(CMAKE) -B $(1) -DHARKEN_TESTS=ON $(2) && $(BIN)/cmake --build $(1) && \
	$(BIN)/ctest --test-dir $(1) --output-on-failure --no-tests=error
# $(call tidy,FOLDER,FILES) checks files with the flags of the build in a folder.
tidy = echo $(2) | xargs -n 1 -P $$(nproc) $(CLANG_TIDY) --quiet -p $(1)
# The CPU's kernel gets the path analyser's default budget, and other files the smaller one in .clang-tidy.
KERNEL := src/providers/cpu/kernel.cpp
FULL_BUDGET := $(addprefix --extra-arg=,-Xclang -analyzer-config -Xclang max-nodes=225000)
# make exports the options it is given, and those of the main build may name what the emulator cannot run.
EMULATOR := -DHARKEN_VENDOR=emulator -DHARKEN_PROVIDERS= -DHARKEN_ARCHS=
EMULATED := 'tests/emulator/*.cpp' 'tests/cpp/emulated_*.cpp'
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
NEW_CLANG := $(abspath $(BUILD))-hip/clang
OLDEST_NVCC := $(abspath $(BUILD))-oldest-nvcc
AARCH64 := --toolchain $(abspath cmake/aarch64.cmake) --install-prefix $(abspath $(BUILD))-aarch64/googletest

.PHONY: run wheel develop test test-install test-vllm test-sanitizers test-aarch64 test-hip test-oldest-nvcc \
	test-memcheck lint

run: $(VENV)/build-tools $(COMPILER)
	$(INSTALL) .
	$(BIN)/python examples/paged.py

# auditwheel gives the wheel its tag, and fails if it needs more of the system than the tag allows.
wheel: $(VENV)/build-tools $(COMPILER)
	rm -f dist/harken-* $(BUILD)/harken-*.whl
	$(WITH_COMPILER) $(BIN)/pip wheel $(BUILT_HERE) --no-deps --wheel-dir $(BUILD) .
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --plat $(AUDITWHEEL_PLAT) --only-plat -w dist $(BUILD)/harken-*.whl
	$(BIN)/python -m build --sdist --no-isolation

# Debian 12's version of g++, but for glibc 2.28, and a GoogleTest that it can link.
$(COMPILER):
	@command -v micromamba >/dev/null || { echo 'A manylinux wheel needs micromamba, or TOOLCHAIN= in a manylinux_2_28' \
		'container. For this machine alone, use "pip wheel ." instead. See docs/building.md.' >&2; false; }
	micromamba create -qy -p $(abspath $(TOOLCHAIN)) --override-channels -c conda-forge \
		gxx_impl_linux-$(MACHINE:x86_%=%)=12.2 sysroot_linux-$(MACHINE:x86_%=%)=2.28 gmock=1.14
	touch $@

develop test-install test-vllm: HARKEN_TESTS := ON
develop: $(VENV)/build-tools $(COMPILER)
	$(INSTALL) '.[dev]'

test: develop
	$(BIN)/ctest --test-dir $(BUILD) --output-on-failure --no-tests=error
	$(BIN)/pytest $(PYTEST_ARGS)

test-install: develop wheel
	$(BIN)/pytest tests/install

# vLLM pins its own PyTorch, so it gets an environment of its own, into which the wheel goes as a user's would.
test-vllm: wheel $(VLLM_VENV)/ready
	$(VLLM_VENV)/bin/pip uninstall --yes harken
	$(VLLM_VENV)/bin/pip install "$$(echo dist/harken-*.whl)[vllm]"
	$(VLLM_VENV)/bin/pytest tests/vllm_backend $(PYTEST_ARGS)

$(VLLM_VENV)/ready:
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install 'vllm==0.36.*' hypothesis pytest
	touch $@

# -g1 gives reports their line numbers. Tracking every variable through the instrumented kernels, as -g does, is slow.
test-sanitizers: $(VENV)/build-tools
	$(call host_tests,$(BUILD)-sanitizers,$(EMULATOR) -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG=-g1 \
		-DCMAKE_C_FLAGS='$(SANITIZERS)' -DCMAKE_CXX_FLAGS='$(SANITIZERS)')

test-aarch64: $(VENV)/build-tools
	$(BIN)/cmake -S /usr/src/googletest -B $(BUILD)-aarch64/googletest-build $(AARCH64)
	$(BIN)/cmake --build $(BUILD)-aarch64/googletest-build --parallel $$(nproc) --target install
	$(call host_tests,$(BUILD)-aarch64,$(AARCH64) -DHARKEN_PROVIDERS=cpu)

# Debian's hipcc is too old for gfx942, so that takes a newer clang and its device libraries.
test-hip: $(VENV)/build-tools
	$(CMAKE) -B $(BUILD)-hip -DHARKEN_VENDOR=hip -DHARKEN_ARCHS=gfx90a -DHARKEN_PROVIDERS=portable
	$(BIN)/cmake --build $(BUILD)-hip
	micromamba create -qy -p $(NEW_CLANG) --override-channels -c conda-forge clangxx=19 lld rocm-device-libs=6.4
	for source in src/gpu/ops/*.cu src/providers/portable/forward.cu; do \
		$(NEW_CLANG)/bin/clang++ --no-default-config --target=x86_64-linux-gnu --sysroot=/ --gcc-toolchain=/usr -x hip \
			--offload-arch=gfx942 --offload-device-only --rocm-path=/usr \
			--rocm-device-lib-path=$(NEW_CLANG)/lib/amdgcn/bitcode -std=c++20 -O3 -ffp-contract=off -Iinclude -Isrc \
			-include gpu/runtime/vendors/hip.hpp -DHARKEN_VENDOR_HEADER='"gpu/runtime/vendors/hip.hpp"' -DHARKEN_VENDOR_COMPILER \
			-DHARKEN_GPU_TYPE=10 -S $$source -o $(BUILD)-hip/$$(basename $$source).gfx942.s || exit; \
	done

# The version in cmake/nvcc.cmake. One kernel stands for the rest, which take minutes.
test-oldest-nvcc: $(VENV)/build-tools
	micromamba create -qy -p $(OLDEST_NVCC)/cuda --override-channels -c conda-forge cuda-nvcc-impl=12.9
	CUDACXX=$(OLDEST_NVCC)/cuda/bin/nvcc $(CMAKE) -B $(OLDEST_NVCC) -DHARKEN_PROVIDERS=hopper -DHARKEN_ARCHS=90a \
		-DHARKEN_WERROR=ON
	$(BIN)/cmake --build $(OLDEST_NVCC) \
		--target CMakeFiles/harken_core.dir/src/providers/hopper/forward_varlen_BFLOAT16.cu.o

# Without PyTorch's caching, every tensor is an allocation of its own, whose ends the sanitizer knows.
test-memcheck: develop
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
		$(BIN)/python -m pytest tests/contract -m smoke -k 'not cpu and not reference'

lint: develop
	clang-format --dry-run --Werror $(call sources,'*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh')
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=python $(BIN)/lint-imports --no-cache
	$(CLANG_TIDY) --quiet -p $(BUILD) $(FULL_BUDGET) $(KERNEL)
	$(call tidy,$(BUILD),$(filter-out $(call sources,$(EMULATED) $(KERNEL) plugins),$(call sources,'*.c' '*.cpp')))
	$(CMAKE) -B $(BUILD)-lint/emulator $(EMULATOR) -DHARKEN_TESTS=ON
	$(call tidy,$(BUILD)-lint/emulator,$(call sources,$(EMULATED)))
	$(CMAKE) -B $(BUILD)-lint/plugin -S plugins/torch -DPython_EXECUTABLE=$(abspath $(BIN))/python
	$(call tidy,$(BUILD)-lint/plugin,$(call sources,'plugins/*.cpp'))

$(VENV)/build-tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --upgrade cmake ninja scikit-build-core 'nanobind<4' apache-tvm-ffi auditwheel build patchelf
	touch $@
