# Each target sets up all that it needs, under .envs and build. docs/architecture.md describes them.
PYTHON ?= python3
JOBS ?= $(shell n=$$(nproc); echo $$((n < 8 ? n : 8)))
# FULL=1 runs every case on every driver, and builds every check's library as users get it.
FULL ?=

FRAMEWORKS := torch paddle
# OneFlow has no wheel for other processors.
ifeq ($(shell uname -m),x86_64)
FRAMEWORKS += oneflow
endif

SOURCES := setup.py pyproject.toml MANIFEST.in $(shell find common_kernels adapters python -type f \
	-not -name '*.pyc' -not -path 'python/lightop/lib/*' -not -path '*.egg-info/*')
NATIVE_SOURCES := $(filter %.h %.cpp %.cu %.cuh,$(SOURCES) $(shell find tests -type f)) $(wildcard examples/*.c)
TOOLS := .envs/tools/bin
WITH_TOOLS := PATH="$(CURDIR)/$(TOOLS):$$PATH"
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

# $(call pytest,ENVIRONMENT). Each core has a worker, so a worker's own threads would only spin against the others.
pytest = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 .envs/$1/bin/python -m pytest -q -n $(JOBS) --dist worksteal \
	$(if $(FULL),--full)
# $(call install,ENVIRONMENT). It builds no kernels, since the checkout has them.
install = LIGHTOP_SKIP_KERNELS=1 LIGHTOP_CUDA_ARCHS= .envs/$1/bin/python -m pip install -q $(PIP_ARGS)

.PHONY: demo kernels generate test test-install release lint format cuda hip emulate emulate-hip fuzz sanitize clean
.PHONY: $(FRAMEWORKS:%=test-%) test-torch-oldest test-torch-newest test-paddleocr cuda-blackwell
.SECONDARY:

demo: kernels .envs/torch/installed
	.envs/torch/bin/python examples/demo.py
	.envs/torch/bin/python benchmarks/models.py --only SmolLM2-135M --contenders stock lightop --rounds 3

# Builds what has changed of the kernels, into the checkout. As with pip, that includes those for the machine's GPU.
kernels: .envs/tools/installed
	$(WITH_TOOLS) $(TOOLS)/python setup.py -q build_ext --inplace --build-temp build/kernels

# Writes the files that list the ops: the type stubs, the reference and the support matrix.
generate: kernels
	for script in type_stubs operator_reference support_matrix; do PYTHONPATH=python $(PYTHON) scripts/$$script.py; done

test: $(FRAMEWORKS:%=test-%)

# Each framework has an environment to itself. Naming it makes its absence a failure, not a skip.
# What needs no framework runs in PyTorch's, with the C ABI.
test-torch: SELECTION := --frameworks c,torch
test-paddle test-oneflow: SELECTION = --frameworks $* $(if $(FULL),,-m adapter)
# OneFlow ends a process that has built about 1,300 graphs, so the full sweeps are spread over more of them.
test-oneflow: SELECTION += $(if $(FULL),-n 8)
test-oneflow: PRELOAD := LD_PRELOAD=$(CURDIR)/build/oneflow_launch_order.so
test-oneflow: build/oneflow_launch_order.so
$(FRAMEWORKS:%=test-%): test-%: kernels .envs/%/installed
	.envs/$*/bin/lightop build $*
	$(PRELOAD) $(call pytest,$*) $(SELECTION) $(PYTEST_ARGS)

build/oneflow_launch_order.so: tests/drivers/oneflow_launch_order.cpp
	mkdir -p build
	$(CXX) -O2 -shared -fPIC -o $@ $< -ldl -pthread

# The two ends of the range of PyTorch releases that lightop supports. pip picks a torchvision to match.
test-torch-oldest: TORCH := torch==2.11.0
test-torch-newest: TORCH := --upgrade torch
test-torch-oldest test-torch-newest: test-%: kernels | .envs/%/bin/python
	grep -vE '^torch(vision)?==' requirements/torch.txt > .envs/$*/requirements.txt
	$(call install,$*) $(TORCH) torchvision -r .envs/$*/requirements.txt -e ".[test]"
	.envs/$*/bin/lightop build torch
	$(call pytest,$*) --frameworks torch $(PYTEST_ARGS)

# PaddleOCR brings many packages that nothing else needs, so its guide runs in an environment of its own.
test-paddleocr: kernels | .envs/paddleocr/bin/python
	$(call install,paddleocr) -r requirements/paddleocr.txt -e ".[paddle,test]"
	$(call pytest,paddleocr) --frameworks paddle tests/paddleocr $(PYTEST_ARGS)

# The sdist, the wheel, and the CUDA library for C programs and with an old driver. Needs nvcc.
test-install: kernels .envs/torch/installed build/wheel/built cuda
	$(WITH_TOOLS) $(call pytest,torch) --frameworks c tests/installs $(PYTEST_ARGS)

release:
	$(MAKE) FULL=1 lint test cuda cuda-blackwell hip emulate emulate-hip fuzz test-install test-paddleocr
	$(MAKE) FULL= test-torch-oldest test-torch-newest

lint: .envs/tools/installed .envs/torch/installed
	$(TOOLS)/ruff check .
	$(TOOLS)/ruff format --check .
	$(TOOLS)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(TOOLS)/mypy --python-executable .envs/torch/bin/python python/lightop setup.py examples benchmarks $(wildcard scripts/*.py)

format: .envs/tools/installed
	$(TOOLS)/ruff check --fix-only .
	$(TOOLS)/ruff format .
	$(TOOLS)/clang-format -i $(NATIVE_SOURCES)

CONFIGURE = $(WITH_TOOLS) cmake -G Ninja -DPython_EXECUTABLE=$(CURDIR)/$(TOOLS)/python
BUILD = $(TOOLS)/cmake --build
FEW_ISAS = -DLIGHTOP_CPU_ISAS=$(if $(FULL),,baseline)
# These builds check the GPU kernels, so the CPU's need be neither many nor fast.
CONFIGURE_GPU = $(CONFIGURE) -S common_kernels -DLIGHTOP_WERROR=ON $(FEW_ISAS) \
	-DCMAKE_CXX_FLAGS_RELEASE="$(if $(FULL),-O3,-O0) -DNDEBUG"

# Needs nvcc, but no GPU. All is built for sm_90, and for sm_80 a file of each kind whose code differs there.
AMPERE_OBJECTS := lightop.dir/softmax/gpu/resident_mixed lightop.dir/channel_norm/gpu/planar_forward \
	lightop.dir/quant_gemm/sm80/warp_tiles lightop.dir/conv/sm80/float16 sm90.dir/conv/sm90/float16
cuda: .envs/tools/installed
	$(CONFIGURE_GPU) -B build/sm_90 -DLIGHTOP_CUDA_ARCHS=90
	$(BUILD) build/sm_90
	$(CONFIGURE_GPU) -B build/sm_80 -DLIGHTOP_CUDA_ARCHS=80
	$(BUILD) build/sm_80 $(if $(FULL),,--target $(AMPERE_OBJECTS:%=CMakeFiles/%.cu.o))

cuda-blackwell: .envs/tools/installed
	$(CONFIGURE_GPU) -B build/blackwell -DLIGHTOP_CUDA_ARCHS=100,120
	$(BUILD) build/blackwell

# Needs hipcc, but no GPU.
hip: .envs/tools/installed
	$(CONFIGURE_GPU) -B build/hip -DLIGHTOP_HIP_ARCHS=gfx906
	$(BUILD) build/hip

WITH_ASAN = LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=1:malloc_context_size=0

# Runs the CUDA kernels, or the HIP ones, on the CPU, under the address sanitizer. Needs neither nvcc nor a GPU.
EMULATE ?= not h100
EMULATOR = build/emulator$(if $(filter %-hip,$@),-hip)
emulate emulate-hip: .envs/tools/installed .envs/torch/installed
	$(CONFIGURE) -S tests/emulator -B $(EMULATOR) -DLIGHTOP_CPU_ISAS=baseline \
		-DLIGHTOP_EMULATE_HIP=$(if $(filter %-hip,$@),ON,OFF)
	$(BUILD) $(EMULATOR)
	$(WITH_ASAN) $(call pytest,torch) --frameworks c --emulator $(EMULATOR)/liblightop.so tests/ops \
		-m driver -k "$(EMULATE)" $(PYTEST_ARGS)

# Makes random calls of the C ABI, with the CPU kernels under the address and undefined-behaviour sanitizers.
fuzz: .envs/tools/installed .envs/torch/installed
	$(CONFIGURE) -S tests/stress -B build/sanitized $(FEW_ISAS)
	$(BUILD) build/sanitized
	$(WITH_ASAN) UBSAN_OPTIONS=halt_on_error=1 $(call pytest,torch) --capture=sys --frameworks c \
		--library build/sanitized/liblightop.so tests/stress --ignore tests/stress/test_processes.py \
		--random-calls 10 $(PYTEST_ARGS)

# Needs a GPU. Without PyTorch's caching allocator, each input is an allocation whose bounds can be checked.
TOOL ?= memcheck
sanitize: kernels .envs/torch/installed
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $(TOOL) --error-exitcode 1 --target-processes all \
		env $(call pytest,torch) --full --frameworks c --devices cuda tests/ops -m driver \
		$(if $(filter initcheck,$(TOOL)),--unwritten-workspace) $(PYTEST_ARGS)

clean:
	rm -rf build .envs python/lightop/lib

# By way of the sdist, so that a file which that lacks is missed. A compiler cache has its objects from `kernels`.
build/wheel/built: $(SOURCES) .envs/tools/installed
	rm -rf build/wheel build/sdist
	$(TOOLS)/python -m build -q --sdist --outdir build/sdist
	tar -xf build/sdist/*.tar.gz -C build/sdist
	$(TOOLS)/python -m pip wheel -q --no-deps -w build/wheel build/sdist/lightop-*/
	touch $@

# The environments share the checkout, and so its one build of the kernels.
.envs/%/installed: pyproject.toml requirements/%.txt | .envs/%/bin/python
	$(call install,$*) -r requirements/$*.txt -e ".[$*,test]"
	$(if $(filter torch,$*),scripts/mend-torchvision .envs/$*/bin/python)
	touch $@

.envs/tools/installed: requirements/tools.txt requirements/cutlass.txt | .envs/tools/bin/python
	$(TOOLS)/python -m pip install -q $(PIP_ARGS) -r $<
	$(TOOLS)/python -m pip install -q $(PIP_ARGS) --no-deps -r requirements/cutlass.txt
	! command -v nvidia-smi || command -v nvcc || $(TOOLS)/python -m pip install -q $(PIP_ARGS) -r requirements/nvcc.txt
	touch $@

.envs/%/bin/python:
	$(PYTHON) -m venv .envs/$*

.envs/oneflow/bin/python:
	PYTHON=$(PYTHON) scripts/make-python-env 3.10 .envs/oneflow
