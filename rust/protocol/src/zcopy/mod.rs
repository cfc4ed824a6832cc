// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Zero copy in Combined mode: the source advertises its pages, and the sink reads them.

mod sink;
mod source;

pub(super) use sink::Sink;
pub(super) use source::{Expiry, Lender};
