// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Checks our decoder and the model against captures of our module talking to the real OFED.
//!
//! The captures are not in the repository. `SDP_OFED_CAPTURES` names their folder:
//!
//! ```text
//! SHARE=FOLDER SDP_OFED_CAPTURES=/mnt qemu/lab exec \
//!     cargo test -p sdp-simulator --lib captures -- --ignored --nocapture
//! ```
//!
//! Each is a `.pcap` of at most one connection over RoCEv2, from its handshake on.

mod ofed;
mod replay;
mod roce;
mod search;
mod transcript;
