# Builds sdp.ko for a kernel of yours, or tries it in the lab's guests. See `make help`.

KDIR ?= /lib/modules/$(shell uname -r)/build
BUILD ?= $(CURDIR)/build

# A module must be built by the compiler that built its kernel.
toolchain = $(shell grep -qsx CONFIG_CC_IS_CLANG=y $(KDIR)/.config && echo LLVM=1)
kbuild = -C $(KDIR) M=$(CURDIR) MO=$(abspath $(BUILD)) $(toolchain)

test_kernels = $(or $(KERNEL),stock debug)
runner = qemu/lab exec cargo run --quiet --package sdp-runner --
guest = qemu/run --kernel $(or $(KERNEL),stock)

.PHONY: modules modules_install check-kernel demo test soak fuzz bench lint clean help

modules: check-kernel
	$(MAKE) $(kbuild) modules
	@echo "Built $(BUILD)/sdp.ko"

modules_install: check-kernel
	$(MAKE) $(kbuild) modules_install

check-kernel:
	@test -f $(KDIR)/.config || { \
		echo "$(KDIR) is not a kernel build directory."; \
		echo "Install your kernel's headers, or name the directory: make KDIR=..."; \
		echo "To try SDP in a virtual machine instead: make demo"; exit 1; } >&2
	@grep -qx CONFIG_RUST=y $(KDIR)/.config || { \
		echo "The kernel in $(KDIR) has no Rust support: sdp.ko needs CONFIG_RUST=y."; exit 1; } >&2
	@test -f $(KDIR)/rust/libkernel.rmeta || { \
		echo "The kernel in $(KDIR) has Rust support, but its Rust metadata (rust/*.rmeta) is missing."; \
		echo "Debian's headers leave it out. In that kernel's source, with its .config and its"; \
		echo "Module.symvers, run 'make KERNELRELEASE=RELEASE olddefconfig modules_prepare'."; \
		echo "Then build here with 'make KDIR=SOURCE KERNELRELEASE=RELEASE'."; exit 1; } >&2
	@grep -qx CONFIG_INFINIBAND_ADDR_TRANS=y $(KDIR)/.config || { \
		echo "The kernel in $(KDIR) has no RDMA support: sdp.ko needs CONFIG_INFINIBAND_ADDR_TRANS=y."; \
		exit 1; } >&2

demo:
	@$(guest) --no-module -- sdp-demo </dev/null

test soak:
	@qemu/lab $(test_kernels)
	@$(runner) $@ $(addprefix --kernel=,$(test_kernels)) $(addprefix --jobs=,$(JOBS)) $(TEST)

# The targets are safe Rust but for a call of fnmatch, so they need no sanitizer. New inputs gather
# outside the checkout.
FUZZ_SECONDS ?= 120
fuzz:
	@qemu/lab exec cargo install --quiet --locked --debug --root /cargo/tools cargo-fuzz@0.12.0
	@for target in $(or $(TEST),decode endpoint datagram parse); do \
		case $$target in parse) crate=rules ;; *) crate=simulator ;; esac; \
		qemu/lab exec mkdir -p /out/corpus/$$target && \
		qemu/lab exec env --chdir=rust/$$crate RUSTC_BOOTSTRAP=1 /cargo/tools/bin/cargo-fuzz run \
			--sanitizer none $$target /out/corpus/$$target fuzz/corpus/$$target -- \
			-max_total_time=$(FUZZ_SECONDS) -max_len=1024 -timeout=20 -verbosity=0 \
			-print_final_stats=1 || exit; \
	done

lint:
	@qemu/lab stock
	@$(runner) test --kernel=stock lint::

-include benchmark/bench.mk

clean:
	rm -rf build target
	@qemu/lab clean-products

help:
	@echo 'make [KDIR=DIR]     build build/sdp.ko for the running kernel, or the one built in DIR'
	@echo 'make modules_install'
	@echo 'make demo           boot a guest, load the module and move data through it'
	@echo 'make test           linters, protocol tests, and guest tests on both kernels'
	@echo '     TEST=TEXT      only the tests whose names contain TEXT'
	@echo '     KERNEL=NAME    only the stock kernel, or only the debug kernel'
	@echo '     JOBS=N         how many guests may run at once'
	@echo 'make soak           the long tests; takes the same variables'
	@echo 'make fuzz           fuzz the decoders, the state machine and rule files, FUZZ_SECONDS=120 each'
	@echo '     TEST=NAME      only decode, endpoint, datagram or parse'
	@echo 'make bench          SDP beside raw verbs, rsockets, SMC-R and TCP; files go to build/bench'
	@echo '     WORK=NAMES     only these works, which Documentation/performance.md lists'
	@echo '     ONLY=LIST      only these transports, such as native,verbs'
	@echo '     CLOCK=NAME     only instructions, or only wall time'
	@echo '     ROUNDS=N       how often to take each figure'
	@echo '     SERVER=ADDRESS not in a guest, but from this host to that one'
	@echo "     REMOTE=COMMAND what runs a command there, if not 'ssh root@ADDRESS'"
	@echo 'make lint           the linters alone'
	@echo "make clean          delete what this checkout built ('qemu/lab clean' deletes the lab)"
