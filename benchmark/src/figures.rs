//! The samples of one work.

use crate::options::Options;
use crate::programs::{Program, Sample};
use crate::sampler::Sampler;
use crate::transport::Transport;
use crate::works::Work;

/// The median of some samples, and an interval that has the true median nine times in ten.
///
/// It assumes nothing of their distribution. Up to seven samples it is their range, and with fewer
/// than five it is less sure.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub greatest: f64,
}

impl Spread {
    pub fn of(numbers: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut sorted: Vec<_> = numbers.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let (count, last) = (sorted.len(), sorted.len().checked_sub(1)?);
        // How many fall below the median is binomial. This is its normal approximation.
        let outside = ((last as f64 - 1.645 * (count as f64).sqrt()) / 2.0) as usize;
        let median = (sorted[last / 2] + sorted[count / 2]) / 2.0;
        Some(Self { least: sorted[outside], median, greatest: sorted[last - outside] })
    }
}

/// One program on one transport, with a sample for each round.
pub struct Figure {
    pub program: Program,
    pub transport: Transport,
    pub samples: Vec<Sample>,
}

impl Figure {
    pub fn costs(&self) -> impl Iterator<Item = f64> + '_ {
        self.samples.iter().map(|sample| sample.cost)
    }

    pub fn spread(&self) -> Spread {
        Spread::of(self.costs()).expect("there is at least one round")
    }
}

pub struct Figures {
    pub work: Work,
    pub figures: Vec<Figure>,
    /// Why each of the figures that failed in some round is missing.
    pub failures: Vec<String>,
}

impl Figures {
    /// The rounds are interleaved, so that drift falls on all transports alike.
    pub fn measure(work: Work, sampler: &mut Sampler, options: &Options) -> Self {
        let (mut figures, mut failures) = (Vec::new(), Vec::new());
        let lab = sampler.rig.lab;
        for case in work.cases.iter().filter(|case| lab || !case.program.is_disruptive()) {
            let wanted = case.transports.iter().copied().filter(|t| options.transports.contains(t));
            let figure = |transport| Figure { program: case.program, transport, samples: vec![] };
            let mut row: Vec<_> = wanted.filter(|&t| sampler.offers(t)).map(figure).collect();
            for _ in 0..options.rounds {
                row.retain_mut(|figure| {
                    let outcome = sampler.sample(figure.program, figure.transport);
                    let outcome = outcome.map(|sample| figure.samples.push(sample));
                    let title = figure.transport.title();
                    let note = |error| failures.push(format!("{}, {title}: {error:#}", case.label));
                    outcome.map_err(note).is_ok()
                });
            }
            figures.append(&mut row);
        }
        Self { work, figures, failures }
    }

    pub fn get(&self, program: Program, transport: Transport) -> Option<&Figure> {
        self.figures.iter().find(|f| f.program == program && f.transport == transport)
    }

    /// The cheapest of those transports that have a figure.
    pub fn best(&self, program: Program, transports: &[Transport]) -> Option<&Figure> {
        let found = transports.iter().filter_map(|&transport| self.get(program, transport));
        found.min_by(|a, b| a.spread().median.total_cmp(&b.spread().median))
    }

    /// The transports that have some figure, in their usual order.
    pub fn transports(&self) -> Vec<Transport> {
        let is_present = |t: &Transport| self.figures.iter().any(|figure| figure.transport == *t);
        Transport::ALL.into_iter().filter(is_present).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The ranks are those of the exact binomial distribution.
    #[test]
    fn more_rounds_narrow_the_interval() {
        for (count, least, greatest) in [(1, 1, 1), (7, 1, 7), (20, 6, 15), (100, 42, 59)] {
            let spread = Spread::of((1..=count).rev().map(f64::from)).unwrap();
            assert_eq!((spread.least, spread.greatest), (least.into(), greatest.into()));
            assert_eq!(spread.median, f64::from(count + 1) / 2.0);
        }
    }
}
