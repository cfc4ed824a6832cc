// SPDX-License-Identifier: GPL-2.0

//! Finding the listener that a request from the fabric, or from this namespace, is for.

use super::{Native, Ports};
use crate::protocol::wire::{Marker, Purpose, Rejection};
use crate::rdma::{ConnectRequest, ServiceHandler};
use crate::sys::cm::Refusal;

impl ServiceHandler for Native {
    fn request(request: ConnectRequest<'_, '_>) -> Result<(), Refusal> {
        let ports = Ports::of(request.net).map_err(|_| Rejection::Unwanted)?;
        let port = request.cm.port;
        let caller = match request.hello.params.marker {
            Some(Marker { purpose: Purpose::Local, proof, .. }) => {
                let interface = ports.ticket(&proof).filter(|_| request.cm.is_looped);
                interface.map(|interface| request.caller(port, interface, true))
            }
            Some(Marker { purpose: Purpose::Upgrade(_), .. }) => None,
            _ => request
                .is_plausible()
                .then(|| request.caller(port, request.netdev.interface, false)),
        };
        let caller = caller.ok_or(Rejection::Unwanted)?;
        ports.listener(&caller).ok_or(Rejection::Unwanted)?.offer(request.cm, caller)
    }
}
