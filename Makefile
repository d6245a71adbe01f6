# Each target installs what it needs first.
#
#   make                 builds build/nibble, with the CUDA module if nvcc is found
#   make serve           serves a small chat model; MODEL= picks another and FLAGS= passes flags on
#   make test            runs every test; PRESET=asan or PRESET=tsan does so under sanitizers
#   make lint            checks formatting, lints and types; FILES= narrows it to some files or folders
#   make format          rewrites the formatting; it takes FILES= too
#   make package         writes an archive and a wheel for any Linux with glibc 2.28 to dist/; it needs conda
#   make clean
#
# They install from Debian. On another Linux, or without root, put scripts/with-conda.sh before make.

MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
PRESET = $(if $(NIBBLE_CONDA),conda,release)
BUILD = $(if $(filter release,$(PRESET)),build,build-$(PRESET))

# Where rustup and NVIDIA's installer put their programs.
export PATH := $(PATH):$(HOME)/.cargo/bin:/usr/local/cuda/bin

.PHONY: nibble serve test lint format package configure clean
.NOTPARALLEL:

nibble: configure
	cmake --build $(BUILD) --target $(addsuffix /all,$(wildcard src/*))

serve: nibble
	$(BUILD)/nibble serve "$(MODEL)" $(FLAGS)

test: export TSAN_OPTIONS += suppressions=$(CURDIR)/tests/tsan.supp
test: configure
	@scripts/setup.sh test $(BUILD)
	cmake --build $(BUILD)
	ctest --preset $(PRESET) --parallel $$(nproc)
	NIBBLE="$(abspath $(BUILD))/nibble" $(BUILD)/venv-test/bin/python -m pytest tests

lint format: configure
	@scripts/setup.sh lint $(BUILD)
	$(BUILD)/venv-lint/bin/python scripts/lint.py --build $(BUILD) $(if $(filter format,$@),--format) $(FILES)

package:
	nvcc=$$(scripts/find-nvcc.sh) && sdk=$$(scripts/find-vulkan.sh) && \
	  CUDACXX=$$nvcc VULKAN_SDK=$$sdk scripts/with-conda.sh $(MAKE) PRESET=conda \
	  CMAKE_FLAGS="-DNIBBLE_CUDA_ARCHITECTURES=all $(CMAKE_FLAGS)"
	scripts/with-conda.sh python scripts/package.py build-conda

configure:
	@scripts/setup.sh build
	cmake --preset $(PRESET) --log-level=NOTICE $(CMAKE_FLAGS)

clean:
	rm -rf $(BUILD)
