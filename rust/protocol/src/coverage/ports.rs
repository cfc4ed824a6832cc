// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A list of ports, as in `80,8000-8099`.

use core::fmt;
use core::str::FromStr;

/// The most ports and ranges in one list.
pub const MAX_RANGES: usize = 32;

/// Ranges of ports, each from its first to its last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ports {
    ranges: [(u16, u16); MAX_RANGES],
    len: usize,
}

impl Ports {
    fn ranges(&self) -> &[(u16, u16)] {
        self.ranges.get(..self.len).unwrap_or_default()
    }

    /// Whether no list was given.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(super) fn contains(&self, port: u16) -> bool {
        self.ranges().iter().any(|&(first, last)| (first..=last).contains(&port))
    }

    /// Adds the ports of a list. Empty items are passed over, so a list may be split after a comma.
    pub(super) fn extend(&mut self, text: &str) -> Result<(), &'static str> {
        const FORM: &str = "write ports from 1 to 65535, as in 80,8000-8099";
        let port = |text: &str| text.trim().parse().ok().filter(|&port: &u16| port > 0).ok_or(FORM);
        let before = self.len;
        for item in text.split(',').filter(|item| !item.trim().is_empty()) {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let range = (port(first)?, port(last)?);
            if range.0 > range.1 {
                return Err("a range goes from its lowest port to its highest");
            }
            *self.ranges.get_mut(self.len).ok_or("a list has at most 32 ports or ranges")? = range;
            self.len = self.len.saturating_add(1);
        }
        (self.len > before).then_some(()).ok_or(FORM)
    }
}

impl FromStr for Ports {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut ports = Self::default();
        ports.extend(text).map(|()| ports)
    }
}

impl fmt::Display for Ports {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ranges().iter().enumerate().try_for_each(|(index, &(first, last))| {
            write!(out, "{}{first}", if index == 0 { "" } else { "," })?;
            if first == last {
                return Ok(());
            }
            write!(out, "-{last}")
        })
    }
}
