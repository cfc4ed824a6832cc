// SPDX-License-Identifier: GPL-2.0

//! What an operator sees and decides: the files in `/proc/net`, apart from the counters.

mod choices;
mod devices;
mod listing;

pub(crate) use choices::Choices;

use crate::sys::pernet::{self, PerNet};
use crate::sys::prelude::*;
use crate::sys::proc_file::{single, ProcFile, Write};
use kernel::sync::Arc;

/// Gives each namespace the files.
pub(crate) struct Files;

pernet::declare_key!(Files);

impl PerNet for Files {
    const FILES: &'static [ProcFile] = &[
        ProcFile { name: c"sdp", seek: single, show: listing::show_as_ofed, write: Write::Nobody },
        ProcFile {
            name: c"sdp_sockets",
            seek: listing::seek,
            show: listing::show,
            write: Write::Nobody,
        },
        ProcFile {
            name: c"sdp_choices",
            seek: single,
            show: choices::show,
            write: Write::Administrator(choices::write),
        },
        ProcFile {
            name: c"sdp_devices",
            seek: single,
            show: devices::show,
            write: Write::Administrator(devices::write),
        },
    ];

    fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self, GFP_KERNEL)?)
    }

    fn exit(inode: u32) {
        choices::forget_namespace(inode);
    }
}
