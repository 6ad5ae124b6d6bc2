# `make demo` and `make test` set up all that they need, under .envs and build.
PYTHON ?= python3
JOBS ?= $(shell n=$$(nproc); echo $$((n < 8 ? n : 8)))

FRAMEWORKS := torch paddle
# OneFlow has no wheel for other processors.
ifeq ($(shell uname -m),x86_64)
FRAMEWORKS += oneflow
endif

SOURCES := setup.py pyproject.toml MANIFEST.in $(shell find common_kernels adapters python -type f \
	-not -name '*.pyc' -not -path 'python/lightop/lib/*' -not -path '*.egg-info/*')
NATIVE_SOURCES := $(filter %.h %.cpp %.cu %.cuh,$(SOURCES)) $(wildcard examples/*.c tests/frameworks/*/*/*.cpp) \
	$(shell find tests/emulator -type f -not -name CMakeLists.txt)
WHEEL = $$(echo build/wheel/lightop-*.whl)
TOOLS := .envs/tools/bin

.PHONY: kernels generate demo test test-install lint format cuda emulate fuzz sanitize clean $(FRAMEWORKS:%=test-%)
.SECONDARY:

demo: .envs/torch/installed
	.envs/torch/bin/python examples/demo.py
	.envs/torch/bin/python benchmarks/models.py --only BERT-base T5-small Llama Swin-T ResNet-50 UNet

test: $(FRAMEWORKS:%=test-%)

# Each framework has an environment to itself. Naming it makes its absence a failure, not a skip.
$(FRAMEWORKS:%=test-%): test-%: .envs/%/installed
	.envs/$*/bin/lightop build $*
	.envs/$*/bin/python -m pytest -q -n $(JOBS) --dist worksteal \
		--frameworks $(if $(filter torch,$*),c$(comma))$* $(PYTEST_ARGS)
comma := ,

# The sdist, the wheel on each Python, and the CUDA library for C programs and with an old driver. Needs nvcc.
test-install: .envs/torch/installed cuda
	PATH="$(CURDIR)/$(TOOLS):$$PATH" .envs/torch/bin/python -m pytest -q -n $(JOBS) --dist worksteal --frameworks c \
		tests/installs $(PYTEST_ARGS)

lint: .envs/tools/installed .envs/torch/installed
	$(TOOLS)/ruff check .
	$(TOOLS)/ruff format --check .
	$(TOOLS)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(TOOLS)/mypy --python-executable .envs/torch/bin/python python/lightop setup.py examples benchmarks $(wildcard scripts/*.py)

# Builds what has changed of the CPU kernels, into the checkout.
kernels: .envs/tools/installed
	PATH="$(CURDIR)/$(TOOLS):$$PATH" cmake -S common_kernels -B build/cpu -G Ninja
	$(TOOLS)/cmake --build build/cpu --parallel $(JOBS)
	install -D -t python/lightop/lib build/cpu/liblightop.so common_kernels/include/lightop.h

# Writes the files that list the ops: the type stubs, the reference and the support matrix.
generate: kernels
	for script in type_stubs operator_reference support_matrix; do PYTHONPATH=python $(PYTHON) scripts/$$script.py; done

format: .envs/tools/installed
	$(TOOLS)/ruff check --fix-only .
	$(TOOLS)/ruff format .
	$(TOOLS)/clang-format -i $(NATIVE_SOURCES)

# Needs nvcc, but no GPU. All is built for sm_90, and for sm_80 a file of each kind whose code differs there.
CONFIGURE_CUDA = PATH="$(CURDIR)/$(TOOLS):$$PATH" cmake -S common_kernels -G Ninja -DLIGHTOP_WERROR=ON \
	-DPython_EXECUTABLE=$(CURDIR)/$(TOOLS)/python
AMPERE_OBJECTS := lightop.dir/softmax/gpu/resident_mixed lightop.dir/channel_norm/gpu/planar_forward \
	lightop.dir/quant_gemm/sm80/warp_tiles lightop.dir/conv/sm80/float16 sm90.dir/conv/sm90/float16
cuda: .envs/tools/installed
	$(CONFIGURE_CUDA) -B build/sm_90 -DLIGHTOP_CUDA_ARCHS=90
	$(TOOLS)/cmake --build build/sm_90 --parallel $(JOBS)
	$(CONFIGURE_CUDA) -B build/sm_80 -DLIGHTOP_CUDA_ARCHS=80
	$(TOOLS)/cmake --build build/sm_80 --parallel $(JOBS) --target $(AMPERE_OBJECTS:%=CMakeFiles/%.cu.o)

.PHONY: hip emulate-hip
# Needs hipcc, but no GPU.
hip: .envs/tools/installed
	$(CONFIGURE_CUDA) -B build/hip -DLIGHTOP_HIP_ARCHS=gfx906
	$(TOOLS)/cmake --build build/hip --parallel $(JOBS)

# Runs the CUDA kernels, or the HIP ones, on the CPU, under the address sanitizer. Needs neither nvcc nor a GPU.
EMULATE ?= not h100
EMULATOR = build/emulator$(if $(filter %-hip,$@),-hip)
emulate emulate-hip: .envs/tools/installed .envs/torch/installed
	PATH="$(CURDIR)/$(TOOLS):$$PATH" cmake -S tests/emulator -B $(EMULATOR) -G Ninja \
		-DLIGHTOP_EMULATE_HIP=$(if $(filter %-hip,$@),ON,OFF)
	$(TOOLS)/cmake --build $(EMULATOR) --parallel $(JOBS)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=1 .envs/torch/bin/python -m pytest -q -n $(JOBS) --dist worksteal \
		--frameworks c --emulator $(EMULATOR)/liblightop.so tests/ops -k "$(EMULATE)" $(PYTEST_ARGS)

# Makes random calls of the C ABI, with the CPU kernels under the address and undefined-behaviour sanitizers.
fuzz: .envs/tools/installed .envs/torch/installed
	PATH="$(CURDIR)/$(TOOLS):$$PATH" cmake -S tests/stress -B build/sanitized -G Ninja
	$(TOOLS)/cmake --build build/sanitized --parallel $(JOBS)
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=1:malloc_context_size=0 UBSAN_OPTIONS=halt_on_error=1 \
		.envs/torch/bin/python -m pytest -q -n $(JOBS) --dist worksteal --capture=sys --frameworks c \
		--library build/sanitized/liblightop.so tests/stress --ignore tests/stress/test_processes.py \
		--random-calls 10 $(PYTEST_ARGS)

# Needs a GPU. Without PyTorch's caching allocator, each input is an allocation whose bounds can be checked.
TOOL ?= memcheck
sanitize: .envs/torch/installed
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $(TOOL) --error-exitcode 1 --target-processes all \
		.envs/torch/bin/python -m pytest -q -n $(JOBS) --dist worksteal --frameworks c --devices cuda tests/ops \
		$(if $(filter initcheck,$(TOOL)),--unwritten-workspace) $(PYTEST_ARGS)

clean:
	rm -rf build .envs

# By way of the sdist, so that a file which that lacks is missed.
build/wheel/built: $(SOURCES) | .envs/torch/bin/python
	rm -rf build/wheel build/sdist
	.envs/torch/bin/python -m pip install -q build "setuptools>=77"
	.envs/torch/bin/python -m build -q --sdist --outdir build/sdist
	tar -xf build/sdist/*.tar.gz -C build/sdist
	.envs/torch/bin/python -m pip wheel -q --no-deps -w build/wheel build/sdist/lightop-*/
	touch $@

.envs/%/installed: build/wheel/built requirements/%.txt | .envs/%/bin/python
	.envs/$*/bin/python -m pip install -q -r requirements/$*.txt "$(WHEEL)[$*,test]"
	.envs/$*/bin/python -m pip install -q --force-reinstall --no-deps $(WHEEL)
	$(if $(filter torch,$*),scripts/mend-torchvision .envs/$*/bin/python)
	touch $@

.envs/tools/installed: requirements/tools.txt requirements/cutlass.txt | .envs/tools/bin/python
	$(TOOLS)/python -m pip install -q -r $<
	$(TOOLS)/python -m pip install -q --no-deps -r requirements/cutlass.txt
	touch $@

.envs/%/bin/python:
	$(PYTHON) -m venv .envs/$*

.envs/oneflow/bin/python:
	PYTHON=$(PYTHON) scripts/make-python-env 3.10 .envs/oneflow
