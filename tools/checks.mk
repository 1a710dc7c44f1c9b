# The Makefile's checks that look for faults. docs/reliability.md says what each needs and finds.

FUZZ_SECONDS ?=
fuzzers = declarations dlpack formulas saved

# $(call build_preset,NAME[,OPTIONS]) configures and builds one of CMakePresets.json, in build/NAME.
build_preset = cmake --preset $(1) --log-level=WARNING $(2) $(CMAKE_FLAGS) && \
  cmake --build --preset $(1) -- --quiet

.PHONY: test-sanitizers test-aarch64 test-gpu-sanitizers test-oldest-gpu test-oldest-torch fuzz coverage

test-sanitizers: $(call needs,cmake)
	$(call build_preset,address,-DCHECK_ROOT="$(check_root)")
	ctest --preset address
	$(call build_preset,thread,-DCHECK_ROOT="$(check_root)")
	ctest --preset thread

test-aarch64: $(call needs,cmake)
	$(call build_preset,aarch64,-DCHECK_ROOT="$$(sh tools/get-check.sh build/check-arm64 arm64)")
	ctest --preset aarch64

# Without FUZZ_SECONDS, each makes a fixed number of runs from a fixed seed.
fuzz: $(call needs,cmake)
	$(call build_preset,fuzz)
	for name in $(fuzzers); do \
	  corpus="build/fuzz/corpus/$$name"; $(if $(FUZZ_SECONDS),,rm -rf "$$corpus";) mkdir -p "$$corpus"; \
	  OMP_NUM_THREADS=1 EXT_TENSOR_ISA=baseline "build/fuzz/tests/fuzz/fuzz_$$name" "$$corpus" tests/fuzz/seeds/$$name $$([ $$name != saved ] || echo tests/python/saved) \
	    $(if $(FUZZ_SECONDS),-max_total_time=$(FUZZ_SECONDS),-seed=1 -runs=$$([ $$name = formulas ] && echo 15000 || echo 50000)) \
	    -dict=tests/fuzz/$$([ $$name = formulas ] && echo formulas || echo words).dict \
	    -max_len=1024 -timeout=20 -malloc_limit_mb=-1 -verbosity=0 -print_funcs=0 \
	    -print_final_stats=1 -artifact_prefix="build/fuzz/$$name-" || exit; \
	done

# What compute-sanitizer leaves out, and why:
# - test_queueing.c blocks a stream on purpose, and the tools would wait for it for ever.
# - test_memory.c fills the GPU.
# - test_sharing.c launches from many threads, where racecheck may lose track of a kernel, or hang.
# - PyTorch's caching allocator is off, as it would hide the end of each tensor. Without it PyTorch
#   can't allocate while a CUDA graph is captured, so those tests go too.
gpu_sanitizer = compute-sanitizer --error-exitcode 1 --report-api-errors no --tool $$tool
sanitized = ops/test_properties sdk/test_rows manual/test_row_layer_by_hand ops/test_embedding_pool \
  ops/test_emb_layernorm ops/test_emb_layernorm_grad ops/test_sequence_pool
test-gpu-sanitizers: $(call needs,test) test-programs
	for tool in memcheck racecheck initcheck; do \
	  CK_EXCLUDE_TAGS="test_queueing.c test_memory.c $$([ $$tool != racecheck ] || echo test_sharing.c)" \
	    $(gpu_sanitizer) "$(BUILD)/cmake/tests/c/ext_tensor_tests" gpu && \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
	    $(gpu_sanitizer) $(python) -m pytest -m gpu -k "not captured" $(sanitized:%=tests/python/%.py) || exit; \
	done

# Runs the GPU tests as a T4 would: on code that has only its instructions, which the driver compiles
# for the GPU at hand, and with the built-in ops held to its limits. It has a build of its own.
test-oldest-gpu: export CUDAARCHS = 75-virtual
test-oldest-gpu: export PYTHONPATH := $(abspath $(BUILD))/oldest/site$(if $(PYTHONPATH),:$(PYTHONPATH))
test-oldest-gpu: export CUDA_CACHE_MAXSIZE = 4294967296
test-oldest-gpu: install_flags = --upgrade --target "$(BUILD)/oldest/site"
test-oldest-gpu: $(call needs,test)
	$(call install,oldest,$(with_tests))
	$(ctest) "$(BUILD)/oldest" --tests-regex _gpu --parallel 3
	LD_LIBRARY_PATH="$(abspath $(BUILD))/oldest/tests/c/as_t4:$$LD_LIBRARY_PATH" \
	  $(pytest) -n auto --maxprocesses 16 --dist loadgroup -m "gpu and not alone"

# Runs the core of the PyTorch tests on the oldest release that is supported. The extension uses
# Python's stable ABI and links to no PyTorch, so the package that is already built serves: a link
# shows it, and nothing else of .venv, to a second environment. To use an environment that you have,
# as OFFLINE=1 must, set OLDEST_TORCH_PYTHON to its python.
oldest_torch = $(abspath $(BUILD))/oldest-torch
oldest_torch_python = $(or $(OLDEST_TORCH_PYTHON),$(oldest_torch)/venv/bin/python)
core_torch_tests = $(addprefix tests/python/hosts/torch/test_, \
  autograd.py kept_values.py modules.py small_calls.py transforms.py \
  compile.py::test_one_inductor_graph_trains_at_every_size \
  compile.py::test_writes_in_place_are_kept_and_ordered \
  compile.py::test_meta_tensors_get_the_layouts_of_real_ones \
  compile.py::test_an_exported_program_runs_at_another_size_in_a_new_process)
test-oldest-torch: package $(if $(OLDEST_TORCH_PYTHON)$(OFFLINE),,$(BUILD)/oldest-torch/installed)
	mkdir -p "$(oldest_torch)/site"
	package=$$($(python) -c 'import ext_tensor; print(*ext_tensor.__path__)') && \
	  ln -sfn "$$package" "$(oldest_torch)/site/ext_tensor"
	PYTHONPATH="$(oldest_torch)/site" "$(oldest_torch_python)" -m pytest --quiet \
	  --require-torch=2.10 -m "not gpu" $(core_torch_tests)

$(BUILD)/oldest-torch/installed: requirements/oldest-torch.txt
	$(PYTHON) -m venv "$(oldest_torch)/venv"
	"$(oldest_torch_python)" -m pip install --quiet -r $<
	touch $@

# With each line counted, the tests past 2^32 elements would take longer than all the rest.
coverage: install_flags = --upgrade --target "$(BUILD)/coverage/site"
coverage: $(call needs,test) $(call needs,coverage) $(onnxruntime)
	$(call install,coverage,$(with_tests) -Ccmake.define.EXT_CUDA=OFF -Ccmake.build-type=None \
	  -Ccmake.define.CMAKE_C_FLAGS="-O1 -fno-inline -w --coverage -fprofile-update=atomic")
	find "$(BUILD)/coverage" -name '*.gcda' -delete
	$(ctest) "$(BUILD)/coverage"
	export PYTHONPATH="$(abspath $(BUILD))/coverage/site" && \
	  $(python) -m pytest -m "not huge" && $(python) -m pytest tests/paddle
	gcovr "$(BUILD)/coverage" --config tools/gcovr.cfg --root .
