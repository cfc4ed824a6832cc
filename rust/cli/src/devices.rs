//! The RDMA devices, as `/proc/net/sdp_devices` has them.

use anyhow::Result;

use crate::{installation, report};

pub const CONTROL: &str = "sdp_devices";
/// The name that stands for all devices, and in the file for those that are added later.
pub const ALL: &str = "*";

pub struct Device {
    pub name: String,
    pub is_present: bool,
    pub is_drained: bool,
    /// Why the module does not use it, if it does not.
    pub refusal: Option<String>,
    pub has_zero_copy: bool,
    /// Whether that may use RDMA Reads, and not only Writes.
    pub has_reads: bool,
    /// Its connections and datagram queue pairs: now, and ever.
    pub users: u64,
    pub joins: u64,
    pub faults: u64,
    /// Its cause, its peer, and how many seconds ago it was.
    pub last_fault: Option<(String, String, u64)>,
}

impl Device {
    /// Why it is refused, and what can be done.
    pub fn explain_refusal(&self) -> Option<(String, &'static str)> {
        let word = self.refusal.as_deref()?;
        let (cause, cure) = match word {
            "exposes_kernel_memory" => (
                "its driver lets any peer read and write the kernel's memory",
                "if every host of the fabric is trusted that far, write 1 to /sys/module/sdp/parameters/trust_hfi1_peers",
            ),
            "peer_can_crash_kernel" => (
                "any TCP client of its listeners can crash the kernel",
                "on a host that is only for trials, write 1 to /sys/module/sdp/parameters/trust_soft_iwarp_peers",
            ),
            _ => ("its driver lacks the queues that a connection needs", "use another device, or stay on TCP"),
        };
        Some((format!("{} is not used: {cause} ({word})", self.name), cure))
    }
}

/// With the row for [`ALL`], which comes last.
pub fn read() -> Result<Vec<Device>> {
    let text = installation::proc_net(CONTROL)?;
    let device = |row: report::Record| {
        let number = |name: &str| row.get(name).and_then(|it| it.as_u64()).unwrap_or(0);
        let word = |name: &str| report::text(&row, name);
        let last_fault = (word("last_fault"), word("last_fault_peer"), number("last_fault_age"));
        Device {
            name: word("name"),
            is_present: number("present") != 0,
            is_drained: number("drained") != 0,
            refusal: Some(word("refusal")).filter(|word| word != "none"),
            has_zero_copy: number("zero_copy") != 0,
            has_reads: number("reads") != 0,
            users: number("users"),
            joins: number("joins"),
            faults: number("faults"),
            last_fault: Some(last_fault).filter(|(cause, ..)| cause != "none"),
        }
    };
    Ok(report::records(&text).map(device).collect())
}
