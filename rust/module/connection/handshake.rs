// SPDX-License-Identifier: GPL-2.0

//! From an address or a request to an open connection. Only the work item runs this.

use super::connect::Attempt;
use super::inbox::{Mail, Note, Notes};
use super::life::{CmState, ANSWER_LIMIT, STALL};
use super::{ConnectError, Connection, Credential, Endpoint};
use crate::base::now;
use crate::base::owner::{Resource, Share};
use crate::base::params;
use crate::base::stats::Counter;
use crate::protocol::wire::{service_id, Hello, HelloParams, Purpose, HEADER_LEN};
use crate::protocol::{Instant, Peer};
use crate::rdma::link::{self, Link};
use crate::sys::cm::{CmId, Resolver};
use crate::sys::prelude::*;
use crate::sys::verbs::{Device, QueuePair};
use kernel::sync::Arc;

/// A connection whose handshake is under way. The identifier is dropped before the queue pair.
pub(super) struct Handshake {
    pub(super) cm_id: KBox<dyn CmId>,
    endpoint: KBox<Endpoint>,
    pub(super) began: Instant,
    _pair: Share,
}

impl Handshake {
    /// Runs an operation of the identifier on the queue pair.
    fn with_pair<T>(
        &mut self,
        operation: impl FnOnce(&mut dyn CmId, &mut QueuePair) -> Result<T>,
    ) -> Result<T> {
        operation(&mut *self.cm_id, self.endpoint.link_mut().pair.as_mut().ok_or(ENOTCONN)?)
    }

    /// Readies the endpoint for its purpose, and returns the parameters that prove our part in that.
    fn hello_params(
        &mut self,
        credential: Option<&(dyn Credential + 'static)>,
        device: &Device,
    ) -> Result<HelloParams> {
        let Some(credential) = credential else {
            return Ok(self.endpoint.hello_params(Purpose::Native, [0; 16]));
        };
        if let Purpose::Upgrade(_) = credential.purpose() {
            self.endpoint.expect_switch().ok_or(ENOMEM)?;
        }
        // iWARP does not tell the peer this number.
        let queue_pair =
            self.with_pair(|_, pair| Ok(if device.is_iwarp() { 0 } else { pair.number() }))?;
        Ok(self.endpoint.hello_params(credential.purpose(), credential.proof(queue_pair)))
    }
}

impl Connection {
    pub(super) fn shake_hands(
        self: &Arc<Self>,
        stage: CmState,
        device: &Device,
        notes: Notes,
        mail: &Mail,
    ) -> Result<CmState, ConnectError> {
        let removed = notes.has(Note::DeviceRemoved).then_some(ConnectError::DeviceRemoved);
        let aborted = notes.has(Note::Abort).then_some(ConnectError::Aborted);
        let given_up = self.lock().connect_error();
        let mailed = mail.connect_error.filter(|_| mail.answer.is_none());
        let stage = match (given_up.or(removed).or(aborted).or(mailed), stage) {
            (None, stage) => stage,
            (Some(ConnectError::Stale), CmState::Requested { handshake, attempt }) => {
                drop(handshake);
                self.reconnect(attempt, device)?
            }
            (Some(cause @ ConnectError::Refused(Some(why))), CmState::Parked { mut cm_id, .. }) => {
                let (private, len) = why.private_data();
                cm_id.reject(private.get(..len).unwrap_or_default());
                return Err(cause);
            }
            (Some(cause), _) => return Err(cause),
        };
        Ok(match (stage, mail.answer) {
            (CmState::Bound { mut resolver, attempt, target }, _) if attempt.is_admitted(notes) => {
                let timeout = params::ACK_TIMEOUT.get() as u8;
                resolver.configure(params::traffic_class(attempt.request.traffic_class), timeout);
                resolver.resolve_address(target).map_err(ConnectError::Unresolved)?;
                CmState::Resolving { resolver, attempt }
            }
            (CmState::Resolving { mut resolver, attempt }, _)
                if notes.has(Note::AddressResolved) =>
            {
                resolver.resolve_route().map_err(ConnectError::Unresolved)?;
                CmState::Resolving { resolver, attempt }
            }
            (CmState::Resolving { resolver, attempt }, _) if notes.has(Note::RouteResolved) => {
                self.request(resolver, attempt, device)?
            }
            (CmState::Requested { mut handshake, attempt }, Some((peer, queue_pair))) => {
                let proof = peer.marker.as_ref().map(|marker| &marker.proof);
                if attempt
                    .request
                    .credential
                    .as_ref()
                    .is_some_and(|it| !it.verifies(queue_pair, proof))
                {
                    return Err(ConnectError::Malformed);
                }
                handshake.with_pair(|cm_id, pair| cm_id.confirm(pair))?;
                self.open(handshake, &peer, device.is_iwarp())?
            }
            // iWARP has connected, with no HelloAck at all.
            (CmState::Requested { .. }, None) if notes.has(Note::Established) => {
                return Err(ConnectError::Malformed)
            }
            (CmState::Parked { cm_id, peer, credential }, _) if notes.has(Note::Admitted) => {
                self.accept(cm_id, peer, credential.as_deref(), device)?
            }
            (CmState::Accepted { mut handshake, peer }, _) => {
                // On iWARP, this side may not send before it has received.
                let established = notes.has(Note::Established) && !device.is_iwarp();
                if !(established || notes.has(Note::EarlyData) || notes.has(Note::Disconnected)) {
                    return Ok(CmState::Accepted { handshake, peer });
                }
                if !established {
                    handshake.cm_id.notify_established();
                }
                self.count(Counter::Accepts);
                self.open(handshake, &peer, false)?
            }
            _ if notes.has(Note::Disconnected) => return Err(ConnectError::Refused(None)),
            (waiting, _) => waiting,
        })
    }

    /// Makes the queue pair, and posts the first receive buffers.
    fn prepare(
        self: &Arc<Self>,
        mut cm_id: KBox<dyn CmId>,
        device: &Device,
        active: bool,
        expects_unmarked: bool,
    ) -> Result<Handshake> {
        let counted = self.owner.claim(Resource::QueuePair)?;
        let settings = self.lock().tuning().settings;
        self.owner.charge(|| {
            let max_inline = params::INLINE_THRESHOLD.get().saturating_add(HEADER_LEN as u32);
            let pair = QueuePair::new(device, self.clone(), max_inline)?;
            let pair = KBox::new(pair, GFP_MAYFAIL)?;
            cm_id.prepare(&pair)?;
            let mut config = link::config(device, &pair, active);
            // Such a peer never asks for large buffers.
            config.start_large |= expects_unmarked;
            let link = Link::new(
                pair,
                (self.id, self.way.copy().ok_or(ENODEV)?),
                self.namespace.clone(),
                &self.owner,
            );
            let place = KBox::new_uninit(GFP_MAYFAIL)?;
            let endpoint = Endpoint::make(link, config, settings, now(), |it| place.write(it));
            Ok(Handshake { cm_id, endpoint: endpoint.ok_or(ENOMEM)?, began: now(), _pair: counted })
        })
    }

    fn request(
        self: &Arc<Self>,
        resolver: Resolver<Self>,
        attempt: Attempt,
        device: &Device,
    ) -> Result<CmState> {
        let request = &attempt.request;
        let cm_id = resolver.into_cm_id(device, service_id(request.port()))?;
        let may_be_ofed = request.credential.is_none() && params::OFED_PEERS.get() != 0;
        let mut handshake = self.prepare(cm_id, device, true, may_be_ofed)?;
        let params = handshake.hello_params(request.credential.as_deref(), device)?;
        let hello =
            Hello { params, source: request.source, destination: request.destination.ip() }.emit();
        // Elsewhere the connection manager tells a silent peer from one that asks us to wait.
        if device.is_iwarp() {
            self.set_cm_timeout(ANSWER_LIMIT);
        }
        let retries = params::RETRY_COUNT.get() as u8;
        match handshake.with_pair(|cm_id, pair| cm_id.request(pair, &hello, retries)) {
            // rdma_cm picks the port of iWARP's TCP connection, and does not ask whether TCP has it.
            Err(error @ (EADDRINUSE | EADDRNOTAVAIL)) if device.is_iwarp() => {
                drop(handshake);
                self.post(Note::Attention);
                self.reconnect(attempt, device).or(Err(error))
            }
            result => result.map(|()| CmState::Requested { handshake, attempt }),
        }
    }

    fn accept(
        self: &Arc<Self>,
        cm_id: KBox<dyn CmId>,
        peer: HelloParams,
        credential: Option<&(dyn Credential + 'static)>,
        device: &Device,
    ) -> Result<CmState> {
        let mut handshake = self.prepare(cm_id, device, false, peer.marker.is_none())?;
        let answer = handshake.hello_params(credential, device)?.emit_ack();
        handshake.with_pair(|cm_id, pair| {
            pair.arm(false);
            cm_id.accept(pair, &answer)
        })?;
        let mut guard = self.lock();
        let state = guard.state();
        (state.cm_deadline, state.stalls) =
            (Some(now().after(ANSWER_LIMIT)), Some(now().after(STALL)));
        Ok(CmState::Accepted { handshake, peer })
    }

    /// Hands the endpoint to the socket's calls.
    fn open(
        self: &Arc<Self>,
        handshake: Handshake,
        peer: &HelloParams,
        speak_first: bool,
    ) -> Result<CmState, ConnectError> {
        let peer = Peer::new(peer, params::OFED_PEERS.get() != 0, now().since(handshake.began));
        let mut guard = self.lock();
        if let Some(cause) = guard.connect_error() {
            drop(guard);
            return Err(cause);
        }
        let Handshake { cm_id, endpoint, _pair, .. } = handshake;
        let state = guard.state();
        let settings = state.tuning.settings;
        (state.endpoint, state.cm_deadline, state.stalls) = (Some(endpoint), None, None);
        guard.apply(|endpoint| {
            endpoint.configure(settings);
            endpoint.establish(peer, now());
            if speak_first {
                endpoint.announce();
            }
        });
        Ok(CmState::Open { cm_id, _pair })
    }
}
