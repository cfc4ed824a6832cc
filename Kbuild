# SPDX-License-Identifier: GPL-2.0

obj-m := sdp.o
sdp-y := rust/module/sdp.o rust/module/sys/helpers.o

sys := rust/module/sys
ccflags-y += -I$(src)/include -I$(src)/$(sys)
# The helpers' only callers are in Rust, and bindgen reads their prototypes from the definitions.
CFLAGS_$(sys)/helpers.o += -Wno-missing-prototypes -Wno-missing-declarations

# bindgen parses with clang, so it gets only the flags that decide what the headers declare.
bindgen_c_flags = -w -fno-builtin -D__BINDGEN__ \
	--target=$(subst x86,x86_64,$(subst arm64,aarch64,$(SRCARCH)))-linux-gnu \
	$(filter-out -fmacro-prefix-map=% -Wp%,$(NOSTDINC_FLAGS) $(LINUXINCLUDE)) $(ccflags-y) \
	-include $(srctree)/include/linux/compiler_types.h \
	$(filter -D% -U% -std=% -fms-% -fshort-wchar -funsigned-char,$(c_flags))

quiet_cmd_sdp_bindgen = BINDGEN $@
      cmd_sdp_bindgen = mkdir -p $(dir $@); \
	$(BINDGEN) $< -o $@ $(shell grep -Ev '^\#|^$$' $(src)/$(sys)/bindgen_parameters) \
	-- $(bindgen_c_flags) -Wp,-MMD,$(depfile)

targets += $(sys)/bindings_generated.rs
$(obj)/$(sys)/bindings_generated.rs: $(src)/$(sys)/helpers.c $(src)/$(sys)/bindgen_parameters FORCE
	$(call if_changed_dep,sdp_bindgen)

$(obj)/rust/module/sdp.o: $(obj)/$(sys)/bindings_generated.rs
$(obj)/rust/module/sdp.o: export SDP_BINDINGS = $(abspath $(obj))/$(sys)/bindings_generated.rs

# With SDP_RUSTDOC=y the module's documentation is built too, in doc/.
quiet_cmd_sdp_rustdoc = RUSTDOC $<
      cmd_sdp_rustdoc = RUST_MODFILE=sdp SDP_BINDINGS=$(abspath $(obj))/$(sys)/bindings_generated.rs \
	$(RUSTDOC) $(filter-out --remap-path-scope=%,$(rust_flags)) --cfg MODULE \
	-Zcrate-attr=no_std -Zcrate-attr='feature($(rust_allowed_features))' \
	-Zunstable-options --extern pin_init --extern kernel -L $(objtree)/rust --sysroot=/dev/null \
	--document-private-items --crate-name sdp --output $(obj)/doc $<

always-$(SDP_RUSTDOC) += doc/sdp/index.html
$(obj)/doc/sdp/index.html: $(src)/rust/module/sdp.rs $(obj)/$(sys)/bindings_generated.rs FORCE
	$(call cmd,sdp_rustdoc)
