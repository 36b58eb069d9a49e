BUILD ?= build
JOBS ?= $(shell nproc)
FUZZ_SECONDS ?= 10
RUNS ?= 10
CTEST = ctest --test-dir $(BUILD) --output-on-failure --no-tests=error -j $$(($(JOBS) * 2))
CONFIGURE = cmake -S . -B $(BUILD) -G Ninja --log-level=WARNING $(CMAKE_FLAGS)

.PHONY: all deps demo tour package everything test suite sanitize portable test-toolchains test-old-kernel test-arm64 test-latest test-install test-ceph fuzz repeat soak interop verbs-on-rxe bench lint format clean

all: deps
	$(CONFIGURE) -DBUILD_TESTING=OFF
	cmake --build $(BUILD) -j $(JOBS)

deps:
	@scripts/install-packages build

demo: all
	@scripts/install-packages demo
	@mkdir -p $(BUILD)/bench && $(CXX) -O2 -shared -fPIC -pthread bench/idle_thread.cpp -o $(BUILD)/bench/libidle_thread.so
	@/usr/bin/python3 -B bench/demo.py $(BUILD)

tour: all
	@scripts/install-packages tour
	@PATH="$(abspath $(BUILD))/bin:$$PATH" examples/tour/run

package:
	@scripts/install-packages package
	$(MAKE) all
	cpack --config $(BUILD)/CPackConfig.cmake $(if $(shell command -v dpkg),,-G 'RPM;TGZ')

portable:
	@scripts/install-packages build package trees
	JOBS=$(JOBS) scripts/build-portable $(BUILD) $(CMAKE_FLAGS)

everything:
	@scripts/install-packages build demo package test
	$(CONFIGURE) -DBUILD_TESTING=ON
	cmake --build $(BUILD) -j $(JOBS)

test: everything
	$(CTEST)

suite: test

sanitized-%:
	@scripts/install-packages build sanitize
	cmake -S . -B $(BUILD)/$* -G Ninja --log-level=WARNING -DBUILD_TESTING=OFF -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_COMPILER=$(if $(filter address,$*),clang++,g++) -DUROCE_SANITIZE=$*
	setarch -R cmake --build $(BUILD)/$* -j $(JOBS)

sanitize: everything sanitized-address sanitized-thread
	$(CTEST) -C sanitized -R '[.](address|thread)$$'

test-latest: everything
	scripts/install-latest $(BUILD)/latest
	$(CTEST) -C latest -R '[.]latest$$'

test-toolchains:
	@scripts/install-packages build trees
	JOBS=$(JOBS) tests/machines/toolchains $(BUILD) $(TOOLCHAINS)

test-old-kernel: everything
	@scripts/install-packages trees
	tests/machines/old-kernel $(BUILD)

test-arm64:
	@scripts/install-packages build test trees arm64
	JOBS=$(JOBS) tests/machines/arm64 $(BUILD)

test-install: package portable
	@scripts/install-packages install
	tests/machines/fresh-debian bullseye $(BUILD)/portable/packages/uroce-*.tar.gz
	tests/machines/fresh-debian bookworm $(BUILD)/packages/uroce_*.deb
	tests/machines/fresh-debian trixie $(BUILD)/portable/packages/uroce-*.tar.gz demo test

test-ceph: all
	@scripts/install-packages ceph
	PATH="$(abspath $(BUILD))/bin:$$PATH" scripts/cluster 2 tests/stacks/ceph

fuzz: everything sanitized-address
	cmake --build $(BUILD)/address -j $(JOBS) --target fuzzers
	scripts/fuzz $(BUILD)/address $(FUZZ_SECONDS)

repeat: everything
	for run in $$(seq $(RUNS)); do echo "Run $$run of $(RUNS)"; $(CTEST) || exit; done

soak: everything
	TEST_SOAK=1 $(CTEST) -R '^(reliability|host)'
	$(MAKE) fuzz FUZZ_SECONDS=600

interop: everything
	tests/interop/against-rxe $(BUILD)
	tests/interop/profile-against-rxe $(BUILD)

verbs-on-rxe: everything
	tests/interop/verbs-on-rxe $(BUILD)

bench: everything
	@scripts/install-packages bench
	/usr/bin/python3 -B bench/run.py $(BUILD) $(BENCH_FLAGS)

lint:
	@scripts/install-packages build test lint
	JOBS=$(JOBS) scripts/lint $(BUILD)/lint

format:
	git ls-files -z '*.c' '*.cpp' '*.h' | xargs -0 clang-format -i

clean:
	rm -rf $(BUILD)
