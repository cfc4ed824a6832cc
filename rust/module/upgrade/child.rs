// SPDX-License-Identifier: GPL-2.0

//! The side that a listener has made, and that is asked for the upgrade.

use super::proof::credential;
use super::{Note, Rendezvous, Upgrade};
use crate::base::owner::Owner;
use crate::base::status::{Mode, Reason};
use crate::connection::Credential;
use crate::protocol::upgrade::Machine;
use crate::protocol::wire::{Capabilities, Marker, Purpose, Rejection, Secret};
use crate::rdma::{transport_port, Caller, ConnectRequest, PortHold, ServiceHandler, UPGRADE_PORT};
use crate::sys::cm::{Refusal, Request};
use crate::sys::net::LOOPBACK_INDEX;
use crate::sys::prelude::*;
use crate::sys::socket::{Handshake, Lookup, Tcp};
use crate::sys::task;
use core::net::IpAddr;
use kernel::sync::Arc;

/// For how long TCP takes back a SYN cookie, in microseconds.
const COOKIE_LIFE: u64 = 120_000_000;

/// What a listener's child knows from TCP's handshake.
#[derive(Clone, Copy)]
pub(super) struct Child {
    /// Its initial sequence number, and its client's.
    iss: u32,
    pub(super) irs: u32,
    /// The earliest time at which its client can have been connected.
    pub(super) born: u64,
}

/// Unless a request succeeds, the TCP connection that it names is left untouched.
impl ServiceHandler for Child {
    fn request(request: ConnectRequest<'_, '_>) -> Result<(), Refusal> {
        let (hello, net) = (&request.hello, request.net);
        let Some(Marker { purpose: Purpose::Upgrade(port), proof, capabilities }) =
            hello.params.marker
        else {
            return Err(Rejection::Unwanted.into());
        };
        // A local connection may have come by way of any device.
        let is_ours = |ip: IpAddr| ip.is_loopback() || net.has_address(ip);
        let is_local =
            request.cm.is_looped && is_ours(hello.source.ip()) && is_ours(hello.destination);
        let service =
            if request.cm.is_iwarp() { transport_port(UPGRADE_PORT) } else { UPGRADE_PORT };
        if request.cm.port != service || !(is_local || request.is_plausible()) {
            return Err(Rejection::Unwanted.into());
        }
        let caller = request.caller(port, request.netdev.interface, is_local);
        let found = match Tcp::find(net, caller.peer, caller.local, caller.interface) {
            Lookup::Nothing if is_local => {
                Tcp::find(net, caller.peer, caller.local, LOOPBACK_INDEX)
            }
            found => found,
        };
        let upgrade: Arc<Upgrade> = match found {
            Lookup::Socket(tcp) => tcp.ulp_state().ok_or(Rejection::Unwanted)?,
            Lookup::Request => return Err(Rejection::TryAgain.into()),
            Lookup::Nothing => return Err(Rejection::Unwanted.into()),
        };
        let Child { iss, irs, born } = upgrade.child.ok_or(Rejection::Unwanted)?;
        let (client, server, initial) = (caller.peer, caller.local, (irs, iss));
        let numbers = upgrade.inspect(Machine::move_numbers);
        let verify = |salt: u64| {
            (numbers.into_iter())
                .map(|moves| Secret { client, server, initial, is_server: true, moves, salt })
                .find(|secret| secret.verifies(request.cm.peer_queue_pair, Some(&proof)))
        };
        // No proof is bound to an iWARP connection, so whoever has heard this one could repeat it.
        let salt = match request.cm.is_iwarp() {
            true => PortHold::of(net).ok().and_then(|hold| hold.salt(born)),
            false => Some(0),
        };
        let salt = salt.ok_or(Rejection::Unwanted)?;
        // The first release would take a salt for a host without SDP, and remember that.
        let refusal = || match verify(0) {
            Some(_) if capabilities.has(Capabilities::SALTS) => Rejection::Salt(salt),
            _ => Rejection::Unwanted,
        };
        let secret = verify(salt).ok_or_else(refusal)?;
        // A server follows its client back to TCP. It gets there soon, but only once it is accepted.
        if upgrade.view().has_link() {
            let is_stuck = upgrade.view().is_returning() && !upgrade.tcp.is_accepted();
            return Err(if is_stuck { Rejection::Unwanted } else { Rejection::TryAgain }.into());
        }
        let resumes = capabilities.has(Capabilities::RESUMES) && !upgrade.is_strict();
        Ok(upgrade.answer(request.cm, &caller, secret, resumes).map_err(Rejection::from)?)
    }
}

impl Upgrade {
    /// For a listener's new child. It runs in softirq.
    pub(crate) fn accepted(tcp: &Tcp, mode: Mode, handshake: Handshake) -> Result<Arc<Self>> {
        let (iss, irs) = handshake.initial;
        let born = handshake
            .answered
            .map_or_else(|| task::micros().saturating_sub(COOKIE_LIFE), u64::from);
        // It has no cgroup until it is accepted, and must not be charged to the interrupted task's.
        Self::new(tcp, Some(Child { iss, irs, born }), mode, GFP_ATOMIC | __GFP_NOWARN)
    }

    /// TCP is destroying a socket that no program has closed. It does not sleep.
    pub(crate) fn destroyed(self: &Arc<Self>) {
        self.note(Note::Destroyed);
        self.kick();
    }

    pub(super) fn listeners_owner(&self) -> Option<Owner> {
        let (mut found, local) = (None, self.tcp.local());
        Rendezvous::of(self.tcp.net()).ok()?.each_listener(local.port(), |listener| {
            let address = listener.tcp.local().ip();
            if listener.tcp.uid() == self.tcp.uid()
                && (address.is_unspecified() || address == local.ip())
            {
                found = found.take().or_else(|| listener.owner.as_ref().cloned());
            }
        });
        found
    }

    /// Takes the client's request, from the connection manager's callback. One claim succeeds.
    fn answer(
        self: &Arc<Self>,
        request: &mut Request<'_>,
        caller: &Caller,
        secret: Secret,
        resumes: bool,
    ) -> Result<(), Reason> {
        if !self.tell(Machine::claim) {
            return Err(Reason::PeerRefused);
        }
        let answered = self.obstacle().and_then(|()| {
            let connection = self.new_connection()?;
            connection.answer(
                request,
                caller,
                Some(credential(secret, &self.owner()?)?),
                resumes,
            )?;
            Ok(connection)
        });
        self.update(|state| match &answered {
            Ok(link) if state.machine.claim_accepted(secret.moves, resumes) => {
                state.connection = Some(link.clone())
            }
            // The socket has closed or settled meanwhile.
            Ok(link) => link.abort_later(),
            Err(reason) => state.machine.claim_refused(*reason),
        });
        self.kick();
        answered.map(drop)
    }

    /// Gives an accepted socket what it could not inherit in softirq.
    pub(super) fn init_accepted(self: &Arc<Self>, child: &Arc<Self>) {
        let mut own = self.lock();
        // The job that was to do this may not have run yet.
        let _ = self.start_service(&mut own);
        // It may outlive the listener, and still be asked.
        let service = own.listener.as_ref().and_then(|listener| listener.service.clone());
        drop(own);
        child.set_covered(self.is_covered());
        if let Some(owner) = self.owner.as_ref() {
            child.owner.populate(owner.clone());
        }
        child.set_zcopy_threshold(self.zcopy_threshold());
        child.store_mode(self.mode());
        // Its listener may have turned strict during this call.
        if child.is_strict() {
            child.tcp.bar_direct_readers::<Self>(true);
            if child.reserve_jobs(GFP_MAYFAIL).is_err() {
                child.tcp.abort(ECONNRESET);
            }
        }
        let control = &mut *child.lock();
        child.inherit_need(control, self);
        let view = child.view();
        if !view.is_unasked() {
            // A request may still be being answered. `commit` lets go of this if it is not needed.
            let may_be_asked = !view.is_settled() && (view.resumes() || !view.has_switched());
            control.service = service.filter(|_| may_be_asked || view.is_returning());
            if self.zcopy_threshold() != -1 {
                child.retune();
            }
            child.trace_accepted(control);
            // A failure that came while it was in the queue could not be applied there.
            child.kick();
        } else if self.mode() == Mode::Tcp {
            let _ = child.keep_on_tcp(control, Reason::Disabled);
        } else {
            if service.as_ref().is_some_and(|service| service.hold.is_taken()) {
                child.tell(Machine::port_taken);
            }
            control.service = service;
        }
    }
}
