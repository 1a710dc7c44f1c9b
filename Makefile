# make demo            builds and runs the C examples, and then those for PyTorch and the example ops
# make test            builds, and runs the C and Python tests on all cores
# make test-quick      the same, without the tests that are marked slow or huge
# make test-packaging  builds, and tests the wheel, the CMake package and `ext-tensor new`
# make wheel           builds the release wheel, for sm_75 to sm_120, into build/dist
# make bench           builds, and runs the benchmark; pass its flags as BENCH="--only pool"
# make minilm          builds, and runs, exports and fine-tunes MiniLM (downloads the model)
# make llama           builds, and runs and fine-tunes SmolLM2 with formulas (downloads the model)
# make hosts           builds, and runs one op library from C, NumPy, PyTorch, JAX and ONNX Runtime
# make lint            runs the format checks, the linters and the type checker
#
# tools/checks.mk has the sanitizers, the fuzzers, the oldest GPU, the oldest PyTorch, AArch64 and
# line coverage.
#
# What they need goes into .venv and build. With OFFLINE=1 nothing is fetched: PYTHON must have the
# packages already, and CHECK_ROOT says where Check is if the system has none. ONNXRUNTIME_ROOT
# names an ONNX Runtime for the C example and its tests, in place of conda-forge's.

PYTHON ?= python3
BUILD ?= build
CMAKE_FLAGS ?=

ifdef OFFLINE
  python := $(PYTHON)
  install_flags := --upgrade --target "$(BUILD)/site"
  export PYTHONPATH := $(abspath $(BUILD))/site$(if $(PYTHONPATH),:$(PYTHONPATH))
else
  python := .venv/bin/python
  needs = .venv/$(1).installed
  export PATH := $(CURDIR)/.venv/bin:$(PATH)
  ifndef ONNXRUNTIME_ROOT
    export ONNXRUNTIME_ROOT := $(abspath $(BUILD))/onnxruntime
    onnxruntime := $(BUILD)/onnxruntime
  endif
endif

has_gpu := $(shell nvidia-smi -L 2>/dev/null | grep -m1 -o GPU)

# Nothing here can run GPU code without a GPU. So it is built for one kind only, to save time: the
# oldest, whose PTX the others can run too.
ifeq ($(has_gpu),)
  export CUDAARCHS ?= 75
endif

check_root = $(if $(CHECK_ROOT)$(OFFLINE),$(abspath $(CHECK_ROOT)),$$(sh tools/get-check.sh "$(BUILD)/check"))
with_tests = -Ccmake.define.EXT_TESTS=ON -Ccmake.define.CHECK_ROOT="$(check_root)"
ctest = ctest --no-tests=error --output-on-failure --test-dir
pytest = $(python) -m pytest --quiet
side_by_side = $(MAKE) --no-print-directory --keep-going --output-sync --jobs=4
left_out = alone

# $(call install,FOLDER,OPTIONS) builds the library, the extension and the C programs once.
install = $(python) -m pip install --quiet --no-build-isolation --no-deps $(install_flags) . \
  -Cbuild-dir="$(BUILD)/$(1)" -Ccmake.define.EXT_EXAMPLES=ON $(addprefix -Ccmake.args=,$(CMAKE_FLAGS)) $(2)

run_model = $(BUILD)/cmake/examples/example_run_model

# Op libraries that users copy from. CMake does not build them, so tidy.sh does not see them. The
# tests' ops are only formatted, as some hold bugs on purpose.
model_ops = $(wildcard examples/ops/*.c)

.PHONY: demo test test-quick test-packaging wheel bench minilm llama hosts lint package test-programs clean
.PHONY: suite-python suite-c suite-paddle suite-upgrade alone-c alone-python

demo:
	@BUILD="$(BUILD)" PYTHON="$(PYTHON)" CMAKE_FLAGS="$(CMAKE_FLAGS)" HAS_GPU="$(has_gpu)" bash tools/demo.sh

# The suites run side by side. Then come the few tests that need the GPU to themselves.
test: $(call needs,test) test-programs
	$(side_by_side) suite-python suite-c suite-paddle suite-upgrade
	$(side_by_side) --jobs=1 alone-c alone-python

test-quick: $(call needs,test) test-programs
	$(side_by_side) suite-python suite-c suite-paddle left_out="alone or slow or huge"

suite-python:
	RUN_MODEL="$(run_model)" $(pytest) -n auto --maxprocesses 16 --dist loadgroup -m "not ($(left_out))"

suite-c:
	OMP_WAIT_POLICY=passive $(ctest) "$(BUILD)/cmake" --parallel 2 --label-exclude alone

suite-paddle suite-upgrade: suite-%:
	$(pytest) tests/$*

alone-c:
	$(ctest) "$(BUILD)/cmake" --label-regex alone --no-tests=ignore

alone-python:
	$(pytest) -m alone $$(grep -rl --include='test_*.py' mark.alone tests/python)

test-packaging: $(call needs,test) package
	$(python) -m pytest tests/packaging

# Machine code for each kind of GPU, and PTX for those to come. The OpenMP runtime is not bundled, so
# that a process has only one, which is PyTorch's if that is loaded.
WHEEL_CUDAARCHS ?= 75-real;80-real;86-real;89-real;90-real;100-real;120
WHEEL_FLAGS = -Cbuild-dir="$(BUILD)/wheel" -Ccmake.define.EXT_CUDA=ON \
  -Ccmake.define.CMAKE_CUDA_ARCHITECTURES="$(WHEEL_CUDAARCHS)" \
  -Ccmake.define.CMAKE_CUDA_FLAGS="--threads=0 -Xfatbin=-compress-all"
wheel: $(call needs,wheel)
	rm -rf "$(BUILD)/wheel/plain"
	$(python) -m pip wheel --verbose --no-build-isolation --no-deps -w "$(BUILD)/wheel/plain" . \
	  $(WHEEL_FLAGS) $(addprefix -Ccmake.args=,$(CMAKE_FLAGS))
	$(python) -m auditwheel repair --exclude libgomp.so.1 -w "$(BUILD)/dist" "$(BUILD)"/wheel/plain/*.whl

bench: package $(call needs,bench$(if $(has_gpu),-gpu))
	$(python) -m bench $(BENCH)

minilm: package $(call needs,minilm)
	$(python) examples/minilm.py --onnx "$(run_model)"

llama: package $(call needs,llama)
	EXT_TENSOR_CACHE="$(BUILD)/ops" $(python) examples/llama.py

hosts: package $(call needs,test)
	EXT_TENSOR_CACHE="$(BUILD)/ops" $(python) examples/hosts/everywhere.py

lint: $(call needs,lint) test-programs
	clang-format --dry-run --Werror $$(git ls-files '*.[ch]' '*.[ch]pp' '*.cu' '*.cuh' '*.inc')
	ruff format --check .
	ruff check .
	mypy
	sh tools/tidy.sh "$(BUILD)/cmake"
	clang-tidy --quiet $(model_ops) -- -std=gnu11 -Iinclude
	clang-tidy --quiet tests/fuzz/*.c -- -std=gnu11 -D_GNU_SOURCE -Iinclude -Isrc \
	  -isystem "$(BUILD)/cmake/dlpack"

package: $(call needs,build) $(onnxruntime)
	$(call install,cmake)

test-programs: $(call needs,build) $(onnxruntime)
	$(call install,cmake,$(with_tests))

$(BUILD)/onnxruntime:
	sh tools/get-onnxruntime.sh "$@"

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: requirements/%.txt $(wildcard requirements/*.txt) | .venv/bin/python
	$(python) -m pip install --quiet -r $<
	touch $@

include tools/checks.mk

clean:
	rm -rf "$(BUILD)"
