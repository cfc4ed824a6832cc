//! What the administrator sends into a tunnel never leaves outside it, and ordinary networks still
//! get RDMA.
//!
//! Each test makes two hosts ([`hosts`]) and one tunnel between them ([`catalogue`]). It installs
//! every way of choosing that tunnel at once ([`steering`]), so that a socket picks one by its mark,
//! port, user or address ([`case`]). Many such sockets then talk together ([`conversation`]) under a
//! [`capture`], and [`verdict`] compares what was seen with what was chosen.

mod capture;
mod case;
mod catalogue;
mod changes;
mod choice;
mod conversation;
mod daemons;
mod hosts;
pub mod netlink;
mod ordinary;
mod steering;
mod sys;
mod verdict;
mod way;

use crate::fixture::{kernel, provider, Kernel, Provider};
use crate::harness::Test;
use crate::{testbed, Registry};
use case::Case;
use catalogue::{Tunnel, OVERLAPPING_VRF, TUNNELS};
use steering::Site;

/// How many cases talk at once. A round of their datagrams must take less time than a lease.
const BATCH: usize = 24;

/// Which guests run a test in `make test`. `make soak` has the full matrix of every tunnel.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    /// Debian's kernel and the debug kernel, with either provider.
    Everywhere,
    /// Both kernels, with soft-RoCE.
    BothKernels,
    Stock,
    /// None: it is a variant of another, and only in the soak of Debian's kernel.
    Soak,
}

pub fn register(tests: &mut Registry) {
    for (turn, tunnel) in TUNNELS.iter().enumerate() {
        let Tunnel { name, reach, .. } = *tunnel;
        if reach != Reach::Soak {
            add(tests, &format!("sample::{name}"), reach, move || {
                check(tunnel, &choice::sample(tunnel, turn));
            });
        }
        let whole = move || check(tunnel, &choice::matrix(tunnel));
        add(tests, &format!("matrix::{name}"), reach, whole).soak().timeout(600);
    }
    let vrf = &OVERLAPPING_VRF;
    add(tests, vrf.name, vrf.reach, || check(vrf, &choice::matrix(vrf)));
    changes::register(tests);
    ordinary::register(tests);
}

fn add<'a>(
    tests: &'a mut Registry,
    name: &str,
    reach: Reach,
    body: impl Fn() + 'static,
) -> &'a mut Test {
    let test = testbed::add(tests, format!("tunnels::{name}"), body);
    match reach {
        Reach::Everywhere => test,
        Reach::BothKernels => test.rxe_only(),
        Reach::Stock => test.rxe_only().stock_only(),
        Reach::Soak => test.rxe_only().stock_only().soak(),
    }
}

/// Runs the cases beside controls, which the same hosts must carry over RDMA in plain sight.
fn check(tunnel: &Tunnel, cases: &[Case]) {
    let site = Site::new(tunnel, cases);
    let size = if kernel() == Kernel::Debug { BATCH / 2 } else { BATCH };
    let mut faults = Vec::new();
    for (index, batch) in cases.chunks(size).enumerate() {
        // iWARP has no datagrams.
        let controls = if provider() == Provider::Siw { 1 } else { 2 };
        let batch = [batch, &case::controls(index)[..controls]].concat();
        faults.extend(verdict::judge(Some(tunnel), &conversation::hold(&site.hosts, &batch)));
    }
    println!("{} cases", cases.len());
    verdict::assert_none(&faults);
}
