//! Which cases a tunnel is tried with.

use super::case::{Case, Chooser, Kind, BOTH, ENDS, FIRST_CONTROL};
use super::catalogue::Tunnel;
use crate::fixture::{kernel, Kernel};

fn applies_to(case: &Case, tunnel: &Tunnel) -> bool {
    let is_outside_its_reach =
        case.kind == Kind::Native && (case.chooser.is_netfilter() || !tunnel.way.is_routed());
    tunnel.way.knows(case.chooser)
        && (tunnel.carries_ipv6 || !case.ipv6)
        && (tunnel.carries)(case)
        && !is_outside_its_reach
        && !(case.chooser.needs_both_ends() && (case.ends != BOTH || case.is_disguised))
}

fn numbered(cases: impl IntoIterator<Item = Case>) -> Vec<Case> {
    cases.into_iter().zip(0..FIRST_CONTROL).map(|(case, number)| Case { number, ..case }).collect()
}

/// Every case that a tunnel can have.
pub fn matrix(tunnel: &Tunnel) -> Vec<Case> {
    let mut cases = Vec::new();
    for &chooser in Chooser::ALL {
        for (&kind, ends) in Kind::ALL.iter().flat_map(|kind| ENDS.map(|ends| (kind, ends))) {
            for (ipv6, is_disguised) in [(false, false), (true, false), (false, true), (true, true)]
            {
                cases.push(Case { is_disguised, ..Case::new(0, kind, chooser, ends, ipv6) });
            }
        }
    }
    // Only Debian's kernel has the tc actions that a disguise takes.
    let can_disguise = tunnel.has_interface && kernel() == Kernel::Stock;
    cases.retain(|case| applies_to(case, tunnel) && (can_disguise || !case.is_disguised));
    numbered(cases)
}

/// Auto mode by mark, port and user at each end and both, and one case of each other kind and of
/// the remaining choosers. `turn` varies the rest from one tunnel to the next.
pub fn sample(tunnel: &Tunnel, turn: usize) -> Vec<Case> {
    use Chooser::*;
    let all = matrix(tunnel);
    let mut random = fastrand::Rng::with_seed(turn as u64);
    let mut pick = |wanted: &dyn Fn(&Case) -> bool| {
        let candidates: Vec<_> = all.iter().copied().filter(wanted).collect();
        random.choice(candidates)
    };
    let groups: [&[Chooser]; 3] =
        [&[SocketMark, NftMark, NoMark], &[SourcePort, DestinationPort], &[RuleUser, NftUser]];
    let mut cases = Vec::new();
    for (group, ends) in groups.iter().flat_map(|group| ENDS.map(|ends| (group, ends))) {
        let fits = |case: &Case| {
            case.kind == Kind::Auto && case.ends == ends && group.contains(&case.chooser)
        };
        cases.push(pick(&fits).expect("a case by mark, by port and by user"));
    }
    for chooser in [Destination, TunnelAddress] {
        cases.extend(pick(&|case| case.kind == Kind::Auto && case.chooser == chooser));
    }
    for kind in [Kind::Strict, Kind::Native, Kind::Datagram] {
        cases.extend(pick(&|case| case.kind == kind && !case.chooser.needs_both_ends()));
    }
    // A lookup without the socket still has its ports, so these are the easiest to overlook.
    cases.extend(pick(&|case| case.kind == Kind::Native && groups[1].contains(&case.chooser)));
    numbered(cases)
}
