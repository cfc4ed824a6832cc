// SPDX-License-Identifier: GPL-2.0

//! Which devices are out of service. They are known by name, so that it outlasts their driver.

use crate::sys::prelude::*;
use crate::sys::verbs::{Device, DeviceName};

/// The most devices that can differ from the rest.
const MAX_EXCEPTIONS: usize = 256;

#[derive(Default)]
pub(super) struct Drain {
    is_default: bool,
    exceptions: KVec<DeviceName>,
}

impl Drain {
    /// Whether a device that is no exception is out of service.
    pub(super) fn is_default(&self) -> bool {
        self.is_default
    }

    pub(super) fn exceptions(&self) -> &[DeviceName] {
        &self.exceptions
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.is_default && self.exceptions.is_empty()
    }

    pub(super) fn has(&self, device: &Device) -> bool {
        !self.is_empty() && self.is_default != self.exceptions.contains(&device.name())
    }

    /// Without a name, it is for all devices.
    pub(super) fn set(&mut self, name: Option<DeviceName>, is_drained: bool) -> Result {
        let Some(name) = name else {
            *self = Self { is_default: is_drained, exceptions: KVec::new() };
            return Ok(());
        };
        if is_drained == self.is_default {
            self.exceptions.retain(|other| *other != name);
        } else if !self.exceptions.contains(&name) {
            (self.exceptions.len() < MAX_EXCEPTIONS).then_some(()).ok_or(ENOSPC)?;
            self.exceptions.push(name, GFP_KERNEL)?;
        }
        Ok(())
    }
}
