//! Whether the figures reach a target.

use crate::figures::{Figures, Spread};
use crate::programs::Program;
use crate::target::{Limit, Target};
use crate::transport::Transport;

/// How one transport does in its worst case.
pub struct Verdict {
    pub holds: bool,
    pub worst: Program,
    /// Its cost over the yardstick's, round by round.
    pub ratio: Spread,
}

impl Target {
    /// There is no verdict unless every case has been measured.
    pub fn judge(&self, figures: &Figures, transport: Transport) -> Option<Verdict> {
        let compare = |&[program, yardstick]: &[Program; 2]| {
            let ours = figures.get(program, transport)?;
            let theirs = figures.best(yardstick, self.peers.unwrap_or(&[transport]))?;
            Some((program, Spread::of(ours.costs().zip(theirs.costs()).map(|(a, b)| a / b))?))
        };
        let cases = self.pairs.iter().map(compare).collect::<Option<Vec<_>>>()?;
        let (worst, ratio) = cases.into_iter().max_by(|a, b| a.1.median.total_cmp(&b.1.median))?;
        let holds = match self.limit {
            Limit::Below => ratio.median < 1.0,
            Limit::AtMost(most) => ratio.median <= most,
        };
        Some(Verdict { holds, worst, ratio })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::figures::Figure;
    use crate::programs::Sample;
    use crate::works;
    use Transport::*;

    /// The sweep of sizes, with the cost of each round of each figure from a function.
    fn sweep(costs: impl Fn(u64, Transport) -> Option<[f64; 3]>) -> Figures {
        let work = works::choose(&["sizes".into()], 65536).remove(0);
        let sample = |cost| Sample { cost, messages: 1, stream_bytes: 0, counters: None };
        let cells = work.cases.iter().flat_map(|c| c.transports.iter().map(|&t| (c.program, t)));
        let figures = cells.filter_map(|(program, transport)| {
            let samples = costs(program.size()?, transport)?.map(sample).into();
            Some(Figure { program, transport, samples })
        });
        Figures { figures: figures.collect(), work, failures: Vec::new() }
    }

    #[test]
    fn the_worst_case_is_set_against_the_best_peer() {
        let figures = sweep(|size, transport| match (size, transport) {
            (65537, Native) => Some([6.0, 5.0, 20.0]),
            (_, Native | Upgraded | RsocketsNoSpin) => Some([4.0; 3]),
            _ => Some([100.0; 3]),
        });
        for target in &figures.work.targets {
            let verdict = target.judge(&figures, Native).unwrap();
            assert!(!verdict.holds && verdict.worst.size() == Some(65537));
            assert_eq!(verdict.ratio, Spread { least: 1.25, median: 1.5, greatest: 5.0 });
            assert!(target.judge(&figures, Upgraded).unwrap().holds);
        }
    }

    #[test]
    fn a_missing_case_is_no_pass() {
        let figures =
            sweep(|size, transport| (size != 16 || transport != Native).then_some([1.0; 3]));
        assert!(figures.work.targets[0].judge(&figures, Native).is_none());
    }
}
