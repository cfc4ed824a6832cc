// SPDX-License-Identifier: GPL-2.0

//! `/proc/net/sdp_devices`: how each device is doing, and taking it out of service.

use crate::base::now;
use crate::rdma::{DeviceRow, Devices};
use crate::sys::net::Net;
use crate::sys::prelude::*;
use crate::sys::verbs::DeviceName;
use kernel::seq_file::SeqFile;

/// The last row, `*`, stands for any device that is added later.
pub(super) fn show(net: &Net, _: u64, file: &SeqFile) -> Result {
    file.call_printf(format_args!(
        "name present drained refusal zero_copy reads users joins faults \
         last_fault last_fault_peer last_fault_age\n"
    ));
    let print = |name: &dyn core::fmt::Display, is_drained: bool, row: Option<DeviceRow>| {
        let health = row.as_ref().and_then(|row| row.health);
        let refusal = row.as_ref().and_then(|row| row.refusal).unwrap_or("none");
        let (zero_copy, reads) =
            row.map_or((0, 0), |row| (u8::from(row.has_zero_copy), u8::from(row.has_reads)));
        let (present, drained) = (u8::from(health.is_some()), u8::from(is_drained));
        let it = health.unwrap_or_default();
        file.call_printf(format_args!(
            "{name} {present} {drained} {refusal} {zero_copy} {reads} {} {} {}",
            it.users, it.joins, it.faults
        ));
        // Whom the host's other namespaces talk to is not for a container to see.
        match it.last_fault.filter(|_| net.is_initial()) {
            Some((fault, peer, when)) => {
                let (fault, age) = (fault.name().to_str().unwrap_or_default(), now().since(when));
                file.call_printf(format_args!(" {fault} {peer} {}\n", age.0 / 1_000_000));
            }
            None => file.call_printf(format_args!(" none none 0\n")),
        }
    };
    let is_drained = Devices::each_row(|row| print(&{ row.name }, row.is_drained, Some(row)))?;
    print(&"*", is_drained, None);
    Ok(())
}

/// Takes `drain NAME` or `resume NAME`, with `*` for all.
pub(super) fn write(_: &Net, text: &str) -> Result {
    let (verb, name) = text.trim().split_once(' ').ok_or(EINVAL)?;
    let name = (name != "*").then(|| DeviceName::new(name.as_bytes())).transpose()?;
    match verb {
        "drain" => Devices::set_drained(name, true),
        "resume" => Devices::set_drained(name, false),
        _ => Err(EINVAL),
    }
}
