//! Knowing, without sleeping, that no TCP packet is on its way.
//!
//! veth and loopback put each packet on the sending processor's backlog, which is served in order. So
//! while a run keeps to one processor, a datagram to itself arrives after all that it sent before.

use std::net::{Ipv4Addr, UdpSocket};

use nix::sched::{sched_getaffinity, sched_getcpu, sched_setaffinity, CpuSet};
use nix::unistd::Pid;

use crate::fixture::Side;

/// A packet may be answered, and the answer too.
const ROUNDS: usize = 3;

/// Keeps the calling thread, and those that it starts, on one processor until it is dropped.
pub struct Barrier {
    echo: UdpSocket,
    processors: CpuSet,
}

impl Barrier {
    pub fn on_this_processor() -> Self {
        let processors = sched_getaffinity(Pid::from_raw(0)).unwrap();
        let mut one = CpuSet::new();
        one.set(sched_getcpu().unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &one).unwrap();
        let echo = Side::B.run(|| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))).unwrap();
        echo.connect(echo.local_addr().unwrap()).unwrap();
        Self { echo, processors }
    }

    pub fn flush(&self) {
        for _ in 0..ROUNDS {
            self.echo.send(&[0]).unwrap();
            // Cases catch signals, which may interrupt this.
            while let Err(error) = self.echo.recv(&mut [0]) {
                assert_eq!(error.kind(), std::io::ErrorKind::Interrupted);
            }
        }
    }
}

impl Drop for Barrier {
    fn drop(&mut self) {
        sched_setaffinity(Pid::from_raw(0), &self.processors).unwrap();
    }
}
