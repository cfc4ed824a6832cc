# `make bench`: in a guest, or with SERVER between this host and that one. Part of the Makefile.

bench_options = $(addprefix --only=,$(ONLY)) $(addprefix --rounds=,$(ROUNDS)) $(WORK)

ifdef SERVER
CARGO ?= cargo
REMOTE ?= ssh root@$(SERVER)
# Its agent on the server must have the same path as it has here.
bench_folder = $(abspath $(or $(CARGO_TARGET_DIR),target))/release

bench:
	$(CARGO) build --release --locked --package sdp-bench --package sdp-bench-preload
	$(REMOTE) mkdir -p $(bench_folder)
	tar -c -C $(bench_folder) sdp-bench libsdp_bench_preload.so | $(REMOTE) tar -x -C $(bench_folder)
	$(bench_folder)/sdp-bench --server $(SERVER) --shell '$(REMOTE)' --output $(BUILD)/bench $(bench_options)
	@echo; echo "The samples and plots are in $(BUILD)/bench."
else
bench_in_guest = qemu/run --kernel $(or $(KERNEL),bench) --timeout 7200 --share $(BUILD)/bench $1 -- \
	sdp-bench --lab --output /mnt $(bench_options) </dev/null

bench:
	$(if $(filter-out instructions wall,$(CLOCK)),$(error CLOCK is instructions or wall))
	@mkdir -p $(BUILD)/bench
	@[ "$(CLOCK)" = wall ] || $(call bench_in_guest,--icount)
	@[ "$(CLOCK)" = instructions ] || $(call bench_in_guest)
	@echo; echo "The samples and plots are in $(BUILD)/bench."
endif
