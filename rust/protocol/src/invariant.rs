// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Checks of what only a bug of ours can make false.
//!
//! A panic in the kernel is a BUG, and saturating arithmetic would carry on with a wrong count. So
//! a broken invariant panics under cargo, and in the kernel warns once and ends its connection.

use super::error::Failure;
use core::sync::atomic::{AtomicBool, Ordering};

/// Checks a condition, and evaluates to a `Result<(), Failure>`. The caller must end the connection
/// with the error. Nothing that a peer or a program does may be able to make the condition false.
macro_rules! invariant {
    ($condition:expr) => {
        if $condition {
            Ok(())
        } else {
            // Both cargo and the module mount these files as `protocol`.
            use $crate::protocol::invariant::Site;
            static SITE: Site =
                Site::new(concat!(file!(), ":", line!(), ": ", stringify!($condition)));
            Err(SITE.report())
        }
    };
}
pub(crate) use invariant;

/// One use of [`invariant!`].
pub(crate) struct Site {
    text: &'static str,
    has_warned: AtomicBool,
}

impl Site {
    pub(crate) const fn new(text: &'static str) -> Self {
        Self { text, has_warned: AtomicBool::new(false) }
    }

    /// Reports that the invariant is broken, and returns the failure of its connection.
    #[cold]
    #[inline(never)]
    pub(crate) fn report(&self) -> Failure {
        complain(self.text, !self.has_warned.swap(true, Ordering::Relaxed));
        Failure::Aborted
    }
}

/// This is no `WARN_ON`, which would stop a host that has `panic_on_warn` over one connection.
#[cfg(MODULE)]
fn complain(text: &str, is_first: bool) {
    if is_first {
        kernel::pr_warn!("WARNING: broken invariant at {text}\n");
    }
}

#[cfg(not(MODULE))]
#[allow(clippy::panic)]
fn complain(text: &str, _is_first: bool) {
    panic!("broken invariant at {text}");
}

#[cfg(test)]
mod tests {
    #[test]
    #[should_panic(expected = "count > 1")]
    fn a_broken_invariant_panics_and_names_itself() {
        let count = 1;
        assert_eq!(invariant!(count > 0), Ok(()));
        let _ = invariant!(count > 1);
    }
}
