// SPDX-License-Identifier: GPL-2.0

//! From an address or a request to an open connection. Only the work item runs this.

use super::dial::Attempt;
use super::inbox::{Mail, Note, Notes};
use super::life::{Stage, ANSWER_LIMIT, STALL};
use super::{Connection, Credential, Endpoint, Setback};
use crate::base::now;
use crate::base::owner::{Resource, Share};
use crate::base::params;
use crate::base::stats::Counter;
use crate::protocol::wire::{service_id, Hello, HelloParams, Purpose};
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

    /// Readies the endpoint for its purpose, and returns a greeting that proves our part in that.
    fn greet(
        &mut self,
        credential: Option<&(dyn Credential + 'static)>,
        device: &Device,
    ) -> Result<HelloParams> {
        let Some(credential) = credential else {
            return Ok(self.endpoint.hello_params(Purpose::Native, [0; 16]));
        };
        if let Purpose::Upgrade(_) = credential.purpose() {
            self.endpoint.expect_switch();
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
        stage: Stage,
        device: &Device,
        notes: Notes,
        mail: &Mail,
    ) -> Result<Stage, Setback> {
        let removed = notes.has(Note::DeviceRemoved).then_some(Setback::DeviceRemoved);
        let aborted = notes.has(Note::Abort).then_some(Setback::Aborted);
        let given_up = self.session().setback();
        let mailed = mail.setback.filter(|_| mail.answer.is_none());
        let stage = match (given_up.or(removed).or(aborted).or(mailed), stage) {
            (None, stage) => stage,
            (Some(Setback::Stale), Stage::Requested { handshake, attempt }) => {
                drop(handshake);
                self.redial(attempt, device)?
            }
            (Some(setback @ Setback::Refused(Some(why))), Stage::Parked { mut cm_id, .. }) => {
                cm_id.reject(why.private_data());
                return Err(setback);
            }
            (Some(setback), _) => return Err(setback),
        };
        Ok(match (stage, mail.answer) {
            (Stage::Bound { mut resolver, attempt, target }, _) if attempt.is_admitted(notes) => {
                let timeout = params::ACK_TIMEOUT.get() as u8;
                resolver.configure(params::traffic_class(attempt.dial.traffic_class), timeout);
                resolver.resolve_address(target).map_err(Setback::Unresolved)?;
                Stage::Resolving { resolver, attempt }
            }
            (Stage::Resolving { mut resolver, attempt }, _) if notes.has(Note::AddressResolved) => {
                resolver.resolve_route().map_err(Setback::Unresolved)?;
                Stage::Resolving { resolver, attempt }
            }
            (Stage::Resolving { resolver, attempt }, _) if notes.has(Note::RouteResolved) => {
                self.request(resolver, attempt, device)?
            }
            (Stage::Requested { mut handshake, attempt }, Some((peer, queue_pair))) => {
                let proof = peer.marker.as_ref().map(|marker| &marker.proof);
                if attempt
                    .dial
                    .credential
                    .as_ref()
                    .is_some_and(|it| !it.verifies(queue_pair, proof))
                {
                    return Err(Setback::Malformed);
                }
                handshake.with_pair(|cm_id, pair| cm_id.confirm(pair))?;
                self.open(handshake, &peer, device.is_iwarp())?
            }
            // iWARP has connected, with no HelloAck at all.
            (Stage::Requested { .. }, None) if notes.has(Note::Established) => {
                return Err(Setback::Malformed)
            }
            (Stage::Parked { cm_id, peer, credential }, _) if notes.has(Note::Admitted) => {
                self.accept(cm_id, peer, credential.as_deref(), device)?
            }
            (Stage::Accepted { mut handshake, peer }, _) => {
                // On iWARP, this side may not send before it has received.
                let established = notes.has(Note::Established) && !device.is_iwarp();
                if !(established || notes.has(Note::EarlyData) || notes.has(Note::Disconnected)) {
                    return Ok(Stage::Accepted { handshake, peer });
                }
                if !established {
                    handshake.cm_id.notify_established();
                }
                self.count(Counter::Accepts);
                self.open(handshake, &peer, false)?
            }
            _ if notes.has(Note::Disconnected) => return Err(Setback::Refused(None)),
            (waiting, _) => waiting,
        })
    }

    /// Makes the queue pair, and posts the first receive buffers.
    fn prepare(
        self: &Arc<Self>,
        mut cm_id: KBox<dyn CmId>,
        device: &Device,
        active: bool,
    ) -> Result<Handshake> {
        let counted = self.owner.claim(Resource::QueuePair)?;
        let settings = self.session().tuning().settings;
        self.owner.charge(|| {
            let pair = KBox::new(
                QueuePair::new(device, self.clone(), params::INLINE_THRESHOLD.get())?,
                GFP_MAYFAIL,
            )?;
            cm_id.prepare(&pair)?;
            let config = link::config(device, &pair, active);
            let link = Link::new(pair, self.id, self.namespace.clone(), &self.owner);
            let endpoint = KBox::new(
                Endpoint::new(link, config, settings, now()).ok_or(ENOMEM)?,
                GFP_MAYFAIL,
            )?;
            Ok(Handshake { cm_id, endpoint, began: now(), _pair: counted })
        })
    }

    fn request(
        self: &Arc<Self>,
        resolver: Resolver<Self>,
        attempt: Attempt,
        device: &Device,
    ) -> Result<Stage> {
        let dial = &attempt.dial;
        let cm_id = resolver.into_cm_id(device, service_id(dial.port()))?;
        let mut handshake = self.prepare(cm_id, device, true)?;
        let params = handshake.greet(dial.credential.as_deref(), device)?;
        let hello =
            Hello { params, source: dial.source, destination: dial.destination.ip() }.emit();
        // Elsewhere the connection manager tells a silent peer from one that asks us to wait.
        if device.is_iwarp() {
            self.set_patience(ANSWER_LIMIT);
        }
        let retries = params::RETRY_COUNT.get() as u8;
        handshake.with_pair(|cm_id, pair| cm_id.request(pair, &hello, retries))?;
        Ok(Stage::Requested { handshake, attempt })
    }

    fn accept(
        self: &Arc<Self>,
        cm_id: KBox<dyn CmId>,
        peer: HelloParams,
        credential: Option<&(dyn Credential + 'static)>,
        device: &Device,
    ) -> Result<Stage> {
        let mut handshake = self.prepare(cm_id, device, false)?;
        let answer = handshake.greet(credential, device)?.emit_ack();
        handshake.with_pair(|cm_id, pair| {
            pair.arm(false);
            cm_id.accept(pair, &answer)
        })?;
        let mut session = self.session();
        let state = session.state();
        (state.patience, state.stalls) =
            (Some(now().after(ANSWER_LIMIT)), Some(now().after(STALL)));
        Ok(Stage::Accepted { handshake, peer })
    }

    /// Hands the endpoint to the socket's calls.
    fn open(
        self: &Arc<Self>,
        handshake: Handshake,
        peer: &HelloParams,
        speak_first: bool,
    ) -> Result<Stage, Setback> {
        let peer = Peer::new(peer, params::OFED_PEERS.get() != 0, now().since(handshake.began));
        let mut session = self.session();
        if let Some(setback) = session.setback() {
            drop(session);
            return Err(setback);
        }
        let Handshake { cm_id, endpoint, _pair, .. } = handshake;
        let state = session.state();
        let settings = state.tuning.settings;
        (state.endpoint, state.patience, state.stalls) = (Some(endpoint), None, None);
        session.apply(|endpoint| {
            endpoint.configure(settings);
            endpoint.establish(peer, now());
            if speak_first {
                endpoint.announce();
            }
        });
        Ok(Stage::Open { cm_id, _pair })
    }
}
