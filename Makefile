DSLOCK_SEEDS ?= 100000
DSLOCK_CHAOS_SECONDS ?= 600
DSLOCK_CHAOS_DELAY_MS ?= 250
CARGO_TARGET_DIR ?= target

SCRIPTS := $(shell grep -rlE '^\#(!.*sh$$| shellcheck shell=)' --exclude-dir=node_modules --exclude-dir=target \
	$(wildcard .ci benches emulator examples tests))

.PHONY: test setup emulator-test lint demo soak chaos bench

test: setup
	cargo test --all-features
	$(MAKE) emulator-test

setup:
	emulator/install

# The first line also builds the examples, which some tests run.
emulator-test: setup
	cargo test --all-features --no-run
	emulator/run cargo test --all-features --tests -- --ignored

lint: setup
	cargo fmt --check
	cargo clippy --all-targets --all-features -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --no-deps --all-features
	shellcheck --external-sources $(SCRIPTS)
	npm install --prefix benches/peers
	npm run --prefix benches/peers lint
	benches/peers/node_modules/.bin/oxlint --deny-warnings docs/rustdoc.js

demo: setup
	cargo build --bin dslock
	PATH="$$(cd "$(CARGO_TARGET_DIR)/debug" && pwd):$$PATH" emulator/run emulator/demo

soak:
	DSLOCK_SEEDS=$(DSLOCK_SEEDS) cargo test --release --test simulation

# Two runs on each emulator: a plain one, and one with this round trip added to every request.
# The two emulators run side by side, whatever the number of cores.
chaos: setup
	cargo test --all-features --test chaos --no-run
	for delay in 0 $(DSLOCK_CHAOS_DELAY_MS); do \
		DSLOCK_CHAOS_SECONDS=$(DSLOCK_CHAOS_SECONDS) DSLOCK_CHAOS_DELAY_MS=$$delay emulator/run \
			cargo test --all-features --test chaos -- --ignored --nocapture --test-threads=2 \
			the_guarantees_hold || exit; \
	done

# ROWS selects rows and emulators; `benches/run --help` lists them. The contention benchmark needs no emulator.
bench: $(if $(filter contention,$(firstword $(ROWS))),,setup)
	benches/run $(ROWS)
