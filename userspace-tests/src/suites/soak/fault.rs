//! What a round of the soak does to its traffic, and which errors that excuses.

use crate::fixture::{kernel, parameter, Kernel};
use crate::testbed::fabric::Fabric;
use crate::testbed::inject::{Allocator, Workers};
use crate::testbed::BROKEN;
use fastrand::Rng;
use libc::{EADDRNOTAVAIL, EAGAIN, ECONNABORTED, ECONNREFUSED, EHOSTUNREACH};
use libc::{ENETDOWN, ENETRESET, ENETUNREACH, ENOBUFS, ENODEV, ENOMEM};
use std::ops::Range;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long, in milliseconds, traffic runs before a fault, under it, and after it.
const BEFORE: Range<u64> = 300..2000;
const DURING: Range<u64> = 2000..6000;
const AFTER: Range<u64> = 500..1500;

listed! {
    #[derive(Clone, Copy, Debug)]
    pub enum Fault {
        /// No fault, but the status files are read all the time.
        Watching,
        /// A device with no inlining or no fast registration, and other thresholds.
        Parameters,
        Loss,
        Reordering,
        Delay,
        Duplication,
        Blackout,
        LinkDown,
        DeviceRemoval,
        /// The kernel's workers lack memory, which needs the debug kernel.
        NoSlab,
        NoPages,
    }
}

fn pause(rng: &mut Rng, milliseconds: Range<u64>) {
    sleep(Duration::from_millis(rng.u64(milliseconds)));
}

impl Fault {
    /// The faults that this kernel can have.
    pub fn all() -> Vec<Fault> {
        let is_possible = |fault: &Fault| {
            kernel() == Kernel::Debug || !matches!(fault, Fault::NoSlab | Fault::NoPages)
        };
        Fault::ALL.iter().copied().filter(is_possible).collect()
    }

    /// The errors that calls may give during a round with this fault.
    pub fn errors(self) -> Vec<i32> {
        let unconnected = [ECONNREFUSED, ECONNABORTED, EHOSTUNREACH, ENETUNREACH, EAGAIN];
        let special: &[i32] = match self {
            Fault::Blackout => &[],
            Fault::LinkDown => &[ENETDOWN, ENODEV, EADDRNOTAVAIL],
            Fault::DeviceRemoval => &[ENETRESET, ENODEV, EADDRNOTAVAIL],
            Fault::NoSlab | Fault::NoPages => &[ENOMEM, ENOBUFS],
            _ => return Vec::new(),
        };
        [special, &unconnected, &BROKEN].concat()
    }

    /// Lets traffic start, inflicts the fault, mends it, and lets traffic recover.
    pub fn inflict(self, fabric: &Fabric, rng: &mut Rng) {
        let host = rng.choice(fabric.hosts()).unwrap();
        let netem = |rng: &mut Rng, netem: String| {
            fabric.impair(&netem);
            pause(rng, DURING);
            fabric.mend();
        };
        pause(rng, BEFORE);
        let size = rng.u32(1..=5);
        let starve = |rng: &mut Rng, allocator| {
            let workers = Workers::mark(allocator);
            workers.fail_randomly(size);
            pause(rng, DURING);
        };
        match self {
            Fault::Watching => {
                let end = Instant::now() + Duration::from_millis(rng.u64(DURING));
                while Instant::now() < end {
                    host.proc_net("sdp");
                    host.stats();
                    pause(rng, 0..10);
                }
            }
            Fault::Parameters => {
                let _changed = [
                    parameter("sdp_inline_thresh", rng.choice([0, 64, 256]).unwrap()),
                    parameter("sdp_fmr_pool_size", rng.u8(0..3)),
                    parameter("sdp_zcopy_thresh", rng.choice([4096, 16384, 65536]).unwrap()),
                    parameter("recv_poll", rng.choice([0, 50, 700]).unwrap()),
                ];
                pause(rng, DURING);
            }
            Fault::Loss => netem(rng, format!("loss {size}%")),
            Fault::Reordering => netem(rng, format!("delay 2ms reorder {}%", size * 5)),
            Fault::Delay => netem(rng, format!("delay {}ms", size * 8)),
            Fault::Duplication => netem(rng, format!("duplicate {size}%")),
            Fault::Blackout => netem(rng, "loss 100%".into()),
            Fault::LinkDown => {
                host.set_link(false);
                pause(rng, 0..3000);
                host.set_link(true);
            }
            Fault::DeviceRemoval => {
                host.remove_device();
                pause(rng, 0..500);
                host.add_device();
            }
            Fault::NoSlab => starve(rng, Allocator::Slab),
            Fault::NoPages => starve(rng, Allocator::Pages),
        }
        pause(rng, AFTER);
    }
}
