// SPDX-License-Identifier: GPL-2.0 OR MIT

//! A thread of the search: a list of calls, made one step at a time.

use super::world::Side;
use crate::stream::{Pages, Stream, UserBuffer};
use sdp_protocol::{
    Buffer, Placing, Reach, Receiving, RecvOptions, Refusal, SendOptions, Sending, Step,
};
use std::rc::Rc;

/// What every mapping is, at offset 0.
const MAPPED: Buffer = Buffer { owner: 0, address: 0, len: 300 };

/// One thing that a thread does. Each goes on until all its bytes have gone or come.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub enum Op {
    /// A send that copies.
    Copy(usize),
    /// A blocking send without a copy.
    ZeroCopy(usize),
    /// A send that leaves its pages with the connection.
    Detach(usize),
    Shutdown,
    /// Blocking reads that would advertise their buffer, for so many bytes or to the end.
    SinkAvail(usize),
    /// Blocking reads that would not.
    Read(usize),
    /// Reads that do not block.
    Poll(usize),
    Map,
    Unmap,
    /// A write to the peer's mapping, which may be refused. It is not copied if it is long.
    Place(usize),
}

#[derive(Hash)]
enum Call {
    Send(Sending<Pages>, UserBuffer),
    Recv(Receiving<Pages>, UserBuffer),
    Place(Placing<Pages>, UserBuffer),
    Unmap,
}

#[derive(Hash)]
pub struct Thread {
    side: usize,
    ops: &'static [Op],
    /// The bytes of the first of them that are done.
    done: usize,
    call: Option<Call>,
    is_in_zcopy: bool,
    is_interrupted: bool,
    mapping: Option<Pages>,
}

impl Thread {
    pub fn new(side: usize, ops: &'static [Op]) -> Self {
        Self {
            side,
            ops,
            done: 0,
            call: None,
            is_in_zcopy: false,
            is_interrupted: false,
            mapping: None,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.ops.is_empty()
    }

    /// Whether a signal would have its call ask for pages back.
    pub fn is_in_zcopy(&self) -> bool {
        self.is_in_zcopy && !self.is_interrupted
    }

    pub fn interrupt(&mut self) {
        match &mut self.call {
            Some(Call::Send(call, _) | Call::Place(Placing { send: call, .. }, _)) => {
                call.interrupt()
            }
            Some(Call::Recv(call, _)) => call.interrupt(),
            _ => {}
        }
        self.is_interrupted = true;
    }

    fn next_op(&mut self) {
        (self.ops, self.done) = (&self.ops[1..], 0);
    }

    fn begin(&mut self, sides: &mut [Side; 2]) -> Option<Call> {
        let (op, incoming) = (self.ops[0], sides[1 - self.side].outgoing.clone());
        let Side { endpoint, outgoing, .. } = &mut sides[self.side];
        match op {
            Op::Copy(len) | Op::ZeroCopy(len) | Op::Detach(len) => {
                let (zcopy_above, detach) =
                    ((op != Op::Copy(len)).then_some(64), op == Op::Detach(len));
                let options =
                    SendOptions { zcopy_above, detach, notified: detach, ..SendOptions::default() };
                let from = UserBuffer::new(outgoing, len - self.done).sending(options);
                return Some(Call::Send(Sending::new(options), from));
            }
            Op::SinkAvail(len) | Op::Read(len) | Op::Poll(len) => {
                let (blocking, sink_avail_above) =
                    (op != Op::Poll(len), (op == Op::SinkAvail(len)).then_some(0));
                let options = RecvOptions { blocking, sink_avail_above, ..RecvOptions::default() };
                return Some(Call::Recv(
                    Receiving::new(options),
                    UserBuffer::new(&incoming, len - self.done),
                ));
            }
            Op::Place(len) => {
                let call = Placing::new(Buffer { len: len as u64, ..MAPPED }, 0, Some(64));
                return Some(Call::Place(call, UserBuffer::new(&Rc::<Stream>::default(), len)));
            }
            Op::Unmap => {
                endpoint.unmap(None);
                return Some(Call::Unmap);
            }
            Op::Shutdown => endpoint.shut_write(),
            Op::Map => {
                let (id, _) = endpoint.map(MAPPED, Reach::At(0)).expect("a mapping");
                let pages = self.mapping.insert(Pages::mapped(0, MAPPED.len as usize));
                [0, 150].into_iter().for_each(|start| {
                    assert_eq!(endpoint.extend_mapping(id, pages.part(start, 150)), Ok(150))
                });
            }
        }
        self.next_op();
        None
    }

    pub fn step(&mut self, sides: &mut [Side; 2]) {
        let Some(mut call) = self.call.take().or_else(|| self.begin(sides)) else { return };
        let endpoint = &mut sides[self.side].endpoint;
        let (step, count) = match &mut call {
            Call::Send(call, from) => (endpoint.send(call, from), call.count()),
            Call::Recv(call, to) => (endpoint.recv(call, to), call.count()),
            Call::Place(call, from) => match endpoint.place(call, from) {
                Err(Refusal::Unmapped) => (Step::Closed, 0),
                step => (step.expect("no other refusal"), 0),
            },
            Call::Unmap => (if endpoint.is_unmapping(None) { Step::Busy } else { Step::Closed }, 0),
        };
        self.is_in_zcopy = step == Step::ZeroCopy;
        let waits = matches!(self.ops[0], Op::SinkAvail(_) | Op::Read(_))
            && count == 0
            && !self.is_interrupted;
        match (step, &mut call) {
            (
                Step::Pin(len),
                Call::Send(call, from) | Call::Place(Placing { send: call, .. }, from),
            ) => call.pinned(Some(from.pin(len))),
            (Step::Pin(len), Call::Recv(call, to)) => call.pinned(Some(to.pin(len))),
            (Step::ZeroCopy | Step::Busy, _) => {}
            (Step::Blocked, _) if waits => {}
            _ => return self.end(call, step, &mut sides[self.side]),
        }
        self.call = Some(call);
    }

    fn end(&mut self, call: Call, step: Step, Side { endpoint, .. }: &mut Side) {
        let (count, buffer) = match call {
            Call::Send(call, from) => (endpoint.end_send(call), Some(from)),
            Call::Recv(call, to) => (endpoint.end_recv(call), Some(to)),
            Call::Place(call, from) => (endpoint.end_place(call), Some(from)),
            Call::Unmap => {
                assert!(
                    !self.mapping.take().expect("a mapping").has_parts(),
                    "unmapped pages are pinned"
                );
                (0, None)
            }
        };
        assert!(
            !buffer.is_some_and(|buffer| buffer.is_pinned()),
            "a call returns with pages pinned"
        );
        (self.done, self.is_interrupted) = (self.done + count, false);
        // A read is done with an urgent byte or a full buffer, and there are none of the first.
        if matches!(step, Step::Done | Step::Closed) || matches!(self.ops[0], Op::Place(_)) {
            self.next_op();
        }
    }
}
