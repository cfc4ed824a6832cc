//! Keeping a part of a guest's tests in `make test`, and leaving the rest to the soak.

use std::collections::HashSet;

use super::{Registry, Test};
use crate::fixture::{Kernel, Provider};

/// Some of the tests that apply to a guest.
#[derive(Clone, Copy, Debug)]
pub enum Choice {
    /// The test of this name, even if it is marked for the soak.
    One(&'static str),
    /// Those whose names begin so, unless they are marked for the soak.
    All(&'static str),
    /// The first of those, and then one in every so many.
    OneIn(usize, &'static str),
}

impl Choice {
    fn among(self, tests: &[&Test]) -> Vec<String> {
        let matches = |test: &&&Test| match self {
            Self::One(name) => test.name == name,
            Self::All(start) | Self::OneIn(_, start) => !test.soak && test.name.starts_with(start),
        };
        let step = if let Self::OneIn(step, _) = self { step } else { 1 };
        tests.iter().filter(matches).step_by(step).map(|test| test.name.clone()).collect()
    }
}

impl Registry {
    /// Leaves all but the chosen tests of one guest to the soak.
    pub fn keep_only(&mut self, kernel: Kernel, provider: Provider, choices: &[Choice]) {
        let kept = self.chosen(kernel, provider, choices);
        self.0.iter_mut().for_each(|test| test.soak = !kept.contains(&test.name));
    }

    /// Leaves all but the chosen tests of one guest out altogether.
    pub fn drop_all_but(&mut self, kernel: Kernel, provider: Provider, choices: &[Choice]) {
        let kept = self.chosen(kernel, provider, choices);
        self.0.retain(|test| kept.contains(&test.name));
    }

    /// Panics if a choice matches none.
    fn chosen(&self, kernel: Kernel, provider: Provider, choices: &[Choice]) -> HashSet<String> {
        let tests: Vec<_> = self.0.iter().filter(|t| t.applies_to(kernel, provider)).collect();
        let mut kept = HashSet::new();
        for choice in choices {
            let names = choice.among(&tests);
            assert!(!names.is_empty(), "{choice:?} matches no test of {kernel:?} on {provider:?}");
            kept.extend(names);
        }
        kept
    }
}
