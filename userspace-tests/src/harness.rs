//! The list of guest tests, and how they are run: each in a process of its own.

pub mod audit;
mod child;
mod choice;
mod schedule;

pub use choice::Choice;
pub use schedule::{run, Tally};

use std::time::Duration;

use crate::fixture::{Kernel, Provider};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// One test, and where it applies.
pub struct Test {
    name: String,
    body: Box<dyn Fn()>,
    timeout: Duration,
    kernel: Option<Kernel>,
    provider: Option<Provider>,
    soak: bool,
    exclusive: bool,
    icount: bool,
}

impl Test {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Fails the test after this many seconds, not 60. The debug kernel gets three times as long.
    pub fn timeout(&mut self, seconds: u64) -> &mut Self {
        self.timeout = Duration::from_secs(seconds);
        self
    }

    pub fn debug_only(&mut self) -> &mut Self {
        self.kernel = Some(Kernel::Debug);
        self
    }

    pub fn stock_only(&mut self) -> &mut Self {
        self.kernel = Some(Kernel::Stock);
        self
    }

    pub fn rxe_only(&mut self) -> &mut Self {
        self.provider = Some(Provider::Rxe);
        self
    }

    pub fn siw_only(&mut self) -> &mut Self {
        self.provider = Some(Provider::Siw);
        self
    }

    /// Moves the test from `make test` to `make soak`.
    pub fn soak(&mut self) -> &mut Self {
        self.soak = true;
        self
    }

    /// Runs the test alone: it changes links, parameters or the module, or needs exact counters.
    pub fn exclusive(&mut self) -> &mut Self {
        self.exclusive = true;
        self
    }

    /// Runs the test only in a guest whose clock counts instructions, which runs no others.
    pub fn icount_only(&mut self) -> &mut Self {
        self.icount = true;
        self
    }

    fn applies_to(&self, kernel: Kernel, provider: Provider) -> bool {
        self.kernel.is_none_or(|only| only == kernel)
            && self.provider.is_none_or(|only| only == provider)
    }
}

/// Which tests to run.
pub struct Selection {
    pub kernel: Kernel,
    pub provider: Provider,
    /// Whether the guest's clock counts instructions.
    pub icount: bool,
    /// The long tests in place of the ordinary ones.
    pub soak: bool,
    /// A name must contain one of these, if there are any.
    pub filters: Vec<String>,
    /// A name must contain none of these.
    pub skips: Vec<String>,
}

impl Selection {
    fn includes(&self, test: &Test) -> bool {
        let matches = |part: &String| test.name.contains(part);
        test.applies_to(self.kernel, self.provider)
            && test.icount == self.icount
            && (test.soak == self.soak || self.filters.contains(&test.name))
            && (self.filters.is_empty() || self.filters.iter().any(matches))
            && !self.skips.iter().any(matches)
    }
}

/// The tests that the suites have added.
#[derive(Default)]
pub struct Registry(Vec<Test>);

impl Registry {
    /// Adds a test, which fails by panicking in any of its threads.
    pub fn add(&mut self, name: impl Into<String>, body: impl Fn() + 'static) -> &mut Test {
        let name = name.into();
        assert!(self.0.iter().all(|test| test.name != name), "two tests are called {name}");
        self.0.push(Test {
            name,
            body: Box::new(body),
            timeout: DEFAULT_TIMEOUT,
            kernel: None,
            provider: None,
            soak: false,
            exclusive: false,
            icount: false,
        });
        self.0.last_mut().expect("just pushed")
    }

    /// The selected tests, in the order of their adding.
    pub fn select(&self, selection: &Selection) -> Vec<&Test> {
        self.0.iter().filter(|test| selection.includes(test)).collect()
    }

    /// All tests, in the order of their adding.
    pub fn all(&self) -> Vec<&Test> {
        self.0.iter().collect()
    }
}
