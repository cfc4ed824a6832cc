# shellcheck shell=bash
# What the lab's scripts share: where things live, and how to enter the tree.

# The Debian release of the tree, and the Linux series taken from its backports.
export SUITE=trixie
export SERIES=7.3
# The other series that the module must build for.
export PREVIOUS_SERIES=7.2

CHECKOUT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
CACHE=${SDP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/sdp}
TREE=$CACHE/tree
# Each checkout builds in a folder of its own, so that two never overwrite each other's module.
OUT=$CACHE/out/$(printf %s "$CHECKOUT" | sha256sum | cut -c1-12)

die() {
	echo "${0##*/}: $*" >&2
	exit 125
}

# Runs a command as root: really so, or inside a user namespace.
as_root() {
	local user=()
	[ "$(id -u)" = 0 ] || user=(--map-root-user --map-auto)
	setpriv --pdeathsig KILL unshare "${user[@]}" --mount "$@"
}

# Runs a command in the tree, which sees the checkout at /src, the kernels at /kernels, build
# products at /out, the other trees at /trees and $SHARE, if set, at /mnt. Nothing that it starts
# outlives it.
in_tree() {
	mkdir -p "$OUT" "$CACHE"/{kernels,cargo,trees}
	as_root --pid --fork --kill-child "$CHECKOUT/qemu/enter" "$TREE" "$CHECKOUT:/src" "$OUT:/out" \
		"$CACHE/kernels:/kernels" "$CACHE/cargo:/cargo" "$CACHE/trees:/trees" ${SHARE:+"$SHARE:/mnt"} -- "$@"
}
