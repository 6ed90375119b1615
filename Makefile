# Each target sets up what it needs in .venv. PYTHON picks the interpreter, and ARGS goes to the
# demo, pytest or the benchmark: make demo ARGS="--attention delta"
PYTHON ?= python3
WORKERS ?= 2

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
EDITABLE := $(INSTALL) --no-build-isolation --editable . --config-settings build-dir=build/kernels \
	--config-settings cmake.define.FT_PRECOMPILE=ON
# A stamp file for each finished step. They live in .venv, and so vanish with it.
DONE := .venv/done
CPP := $(shell find csrc scripts -name '*.cpp' -o -name '*.h')
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-all versions lint docs cross bench peers

demo: $(DONE)/package
	$(BIN)/fast-transformers demo $(ARGS)

# Idle OpenMP threads would otherwise spin on the core that the other worker needs.
test: $(DONE)/package $(DONE)/test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal $(ARGS)

# Also the sweeps, the tests that compile for minutes, and those that download a model.
test-all:
	$(MAKE) test ARGS="-m 'not gpu' $(ARGS)"

# The tests that lean on the internals of torch or transformers, on the newest releases of those and
# on the oldest that we admit.
INTERNALS := tests/support tests/accelerate tests/operators tests/integrations \
	tests/families/test_counterparts.py tests/attention/test_recomputation.py tests/layers/test_replay.py \
	tests/layers/test_dense_training.py tests/functional/test_sdpa.py
versions: versions-newest versions-oldest
versions-%: $(DONE)/%
	OMP_NUM_THREADS=1 .venv/$*/bin/python -m pytest -q -p no:cacheprovider $(INTERNALS) $(ARGS)

# mypy reads the annotations of the optional dependencies, which come with the tests.
lint: $(DONE)/package $(DONE)/test $(DONE)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP)

docs: $(DONE)/docs
	$(BIN)/mkdocs build --strict

cross: $(DONE)/build $(DONE)/cross
	$(BIN)/python scripts/cross-compile $(ARGS)

bench: $(DONE)/package
	$(BIN)/python benchmarks/run.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python benchmarks/memory.py)

# onnxruntime and its tools come with the tests, as does most of what the others need. Installing
# them without their dependencies leaves OpenVINO's telemetry package out.
peers: build/peers/fast_transformers build/llama/llama_cpp $(DONE)/test
	$(INSTALL) --no-deps ctranslate2 nncf openvino pydot tabulate

# llama.cpp, compiled for this machine's CPU. Its rows also need transformers, from the tests.
build/llama/llama_cpp: | $(DONE)/package $(DONE)/test
	CMAKE_ARGS="-DGGML_NATIVE=ON -DGGML_METAL=OFF -DLLAVA_BUILD=OFF" \
		$(INSTALL) --no-deps --no-build-isolation --no-binary llama-cpp-python \
		--target build/llama llama-cpp-python==0.3.38 diskcache==5.6.4 gguf==0.19.0

# The original, for the benchmark. It compiles for minutes, and for CUDA too if it finds nvcc.
WITHOUT_NVCC = $$(IFS=:; for d in $$PATH; do [ -x "$$d/nvcc" ] || printf %s: "$$d"; done)
build/peers/fast_transformers: | $(DONE)/package
	$(INSTALL) setuptools wheel
	PATH="$(WITHOUT_NVCC)$(BIN)" $(INSTALL) --no-deps --no-build-isolation --target build/peers \
		pytorch-fast-transformers==0.4.0

$(DONE)/venv:
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	@mkdir -p $(DONE) && touch $@

$(DONE)/build $(DONE)/test $(DONE)/lint $(DONE)/docs $(DONE)/cross: $(DONE)/venv pyproject.toml constraints.txt
	$(INSTALL) --group $(@F)
	@touch $@

# Environments with other releases of the two. All else comes from .venv, the kernels included.
# To get what has been released since, delete .venv/done/newest.
RELEASES_newest := torch transformers
RELEASES_oldest := torch==2.9.0 transformers==5.27.0
PACKAGES_OF = $$($(1)/bin/python -c "import sysconfig; print(sysconfig.get_path('purelib'))")
$(DONE)/newest $(DONE)/oldest: pyproject.toml | $(DONE)/package $(DONE)/test
	$(BIN)/python -m venv --without-pip .venv/$(@F)
	echo "import site; site.addsitedir('$(call PACKAGES_OF,.venv)')" \
		> "$(call PACKAGES_OF,.venv/$(@F))/pinned.pth"
	.venv/$(@F)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts --upgrade \
		$(RELEASES_$(@F))
	@touch $@

# If the kernels do not compile, show why, go on without them, and try again next time.
$(DONE)/package: $(DONE)/build CMakeLists.txt $(shell find cmake csrc) $(shell find src -name __init__.py)
	@echo "Installing the package with torch, and compiling its kernels. This takes a few minutes."
	@if FAST_TRANSFORMERS_REQUIRE_KERNELS=1 $(EDITABLE); then touch $@; \
		else rm -rf build/kernels && $(EDITABLE); fi

# A CUDA build of torch brings its own Triton. Beside a CPU build, test the oldest that we support.
$(DONE)/test: $(DONE)/triton $(DONE)/timm
$(DONE)/triton: | $(DONE)/package
	$(BIN)/python -m pip show --quiet triton 2>/dev/null || \
		$(INSTALL) "triton==3.6.0; sys_platform == 'linux'"
	@touch $@

# Its models need neither torchvision nor the build of torch that torchvision would bring.
$(DONE)/timm: | $(DONE)/package
	$(INSTALL) --no-deps timm
	@touch $@
