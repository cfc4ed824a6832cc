# Builds sdp.ko for a kernel of yours, or tries it in the lab's guests. See `make help`.

KDIR ?= /lib/modules/$(shell uname -r)/build
BUILD ?= $(CURDIR)/build

# Only the command line may narrow a run: other software exports these names too.
define ignore_exported
ifeq ($$(origin $1),environment)
$$(if $$(filter test soak bench,$$(MAKECMDGOALS)),$$(warning ignoring $1, which counts only on make's command line))
undefine $1
endif
endef
$(foreach name,TEST KERNEL,$(eval $(call ignore_exported,$(name))))

kbuild = packaging/kbuild $(KDIR) $(BUILD)
test_kernels = $(or $(KERNEL),stock debug)
runner = qemu/lab exec cargo run --quiet --package sdp-runner --
guest = qemu/run --kernel $(or $(KERNEL),stock)

# soak_trees GROUP,TREES: the trees, unless TEST or KERNEL rules out the group of tests that needs them.
soak_trees = $(if $(and $(filter stock,$(test_kernels)),$(filter $1::%,$(or $(TEST),$1::))),$2)

.PHONY: all modules deb demo test soak fuzz bench lint doc rust-analyzer clean help

all: modules tools

modules:
	+@$(kbuild) modules
	@echo "Built $(BUILD)/sdp.ko"

# DKMS has the module's part of the source alone.
-include packaging/install.mk

deb:
	@qemu/lab deb
	@ls build/deb/*.deb

demo:
	@$(guest) --no-module -- sdp-demo </dev/null

# The release that later ones must talk to. `released::` builds its module from this archive.
$(BUILD)/released.tar:
	@mkdir -p $(BUILD)
	git archive --output=$@ 310f856e0bdaaae6b5362454f5deb707b400cc3c

soak: $(call soak_trees,released,$(BUILD)/released.tar)

test soak:
	@qemu/lab $(test_kernels) \
		$(if $(filter soak,$@),$(call soak_trees,install,workshop server) $(call soak_trees,portable,ports))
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

doc rust-analyzer:
	@qemu/lab stock
	@qemu/lab $@

clean:
	rm -rf build target rust/module/rust-project.json
	@qemu/lab clean-products

help:
	@echo 'make                build the module, the command and the library'
	@echo 'make modules        only build/sdp.ko'
	@echo "     KDIR=DIR       the kernel's headers or build directory, if not the running kernel's"
	@echo "     KSRC=PATH      its source, if it lacks Rust metadata and is not Debian's"
	@echo 'make tools          only the command and the library'
	@echo 'make install        install the tools, and the module if it is built; takes PREFIX and DESTDIR'
	@echo 'make uninstall      remove both; takes the same'
	@echo 'make deb            build the Debian packages into build/deb'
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
	@echo "     KERNEL=stock   on Debian's kernel, and not the benchmark's own"
	@echo '     ROUNDS=N       how often to take each figure'
	@echo '     SERVER=ADDRESS not in a guest, but from this host to that one'
	@echo "     REMOTE=COMMAND what runs a command there, if not 'ssh root@ADDRESS'"
	@echo 'make lint           the linters alone'
	@echo 'make doc            rustdoc for the module and the crates, in build/doc'
	@echo 'make rust-analyzer  describe the module in rust/module/rust-project.json'
	@echo "make clean          delete what this checkout built ('qemu/lab clean' deletes the lab)"
