export CGO_ENABLED := 0
export PATH := $(CURDIR)/.tools/bin:$(PATH):/usr/sbin:/sbin

.PHONY: generate build test test-cluster soak race fuzz lint bench dist

# The tag leaves out a debug page whose templates make the linker keep every method.
build:
	go build -trimpath -tags grpcnotrace -o bin/sluice ./cmd/sluice

# The BPF objects, which are committed.
generate:
	tools/install generate
	go generate ./internal/dataplane/ebpf/bpf

test: build
	tools/install test
	tools/test

# Flags go in ARGS: make test-cluster ARGS='-run TestMigration'
test-cluster:
	tools/install test
	tools/install cluster
	[ -d /proc/sys/net/bridge ] || tools/as-root modprobe br_netfilter
	go mod download
	SLUICE_TEST_MAY_LACK= go test -tags e2e -exec "'$(CURDIR)/tools/as-root'" -v -count 1 -timeout 2h ./test/e2e $(ARGS)

# make soak SOAK=1h SEED=100 SEEDS=50
soak: build
	tools/install test
	tools/test soak

race:
	tools/install test
	tools/install race
	tools/test race

fuzz:
	tools/fuzz $(FUZZ)

# The shared cache would replay findings under the paths of another checkout, past their nolint comments.
lint:
	tools/install lint
	GOLANGCI_LINT_CACHE="$(CURDIR)/.tools/lint-cache" golangci-lint run ./...

# Flags go in ARGS: make bench ARGS=-help
bench: build
	tools/install test
	$(if $(findstring -relay,$(ARGS)),tools/install bench)
	SLUICE_TEST_BINARY="$(CURDIR)/bin/sluice" go run -exec tools/as-root ./test/bench $(ARGS)

# make dist VERSION=v1.0.0 REPOSITORY=example.com/sluice
dist:
	go run ./tools/dist
