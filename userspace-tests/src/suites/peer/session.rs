//! The peer's side of an SDP connection. Left to itself it keeps the rules as OFED does, and it
//! checks that the module keeps them too.

use super::link::{Event, Link, PATIENCE};
use super::message::*;
use std::collections::VecDeque;
use std::time::Duration;

pub struct Session {
    pub link: Link,
    /// The MSeq of the last message each way.
    pub sent: u32,
    pub received: u32,
    /// The highest MSeq that each side's credits allow.
    our_limit: u32,
    their_limit: u32,
    /// The size of the module's receive buffers.
    pub buffer_size: usize,
    /// Whether messages ask for a wake-up, as a marked peer's must and OFED's do not.
    pub solicits: bool,
    inbox: VecDeque<Message>,
    ended: bool,
}

impl Session {
    /// Starts from the module's Hello or HelloAck.
    pub fn new(link: Link, greeting: &Message) -> Session {
        let size = if greeting.mid() == HELLO { LOCAL_RCV_SZ } else { ACT_RCV_SZ };
        Session {
            link,
            sent: 0,
            received: 0,
            our_limit: greeting.get(BUFS),
            their_limit: BUFFERS.into(),
            buffer_size: greeting.get(size) as usize,
            solicits: false,
            inbox: VecDeque::new(),
            ended: false,
        }
    }

    pub fn credits(&self) -> u32 {
        self.our_limit.saturating_sub(self.sent)
    }

    /// The next message, with the right sequence numbers, for the caller to spoil and [`Self::post`].
    pub fn compose(&self, mid: u8, body: &[u8]) -> Message {
        Message::new(mid, body).with(MSEQ, self.sent + 1).with(MSEQ_ACK, self.received)
    }

    /// Sends a message as it is, whatever the credits.
    pub fn post(&mut self, message: Message) {
        self.sent += 1;
        self.their_limit = self.received + u32::from(BUFFERS);
        self.link.wire.send(&message.0, self.solicits);
    }

    /// Waits until the credits allow any message. Returns false if the connection ends first.
    #[track_caller]
    pub fn await_credits(&mut self) -> bool {
        while self.credits() < 3 && !self.ended {
            self.step();
        }
        !self.ended
    }

    #[track_caller]
    pub fn send(&mut self, mid: u8, body: &[u8]) {
        assert!(self.await_credits(), "the module ended the connection");
        self.post(self.compose(mid, body));
    }

    #[track_caller]
    pub fn send_count(&mut self, mid: u8, count: u32) {
        self.send(mid, &count.to_be_bytes());
    }

    #[track_caller]
    pub fn send_data(&mut self, bytes: &[u8]) {
        for piece in bytes.chunks(self.buffer_size - HEADER) {
            self.send(DATA, piece);
        }
    }

    /// The next message other than a credit update or a ChRcvBuf, or `None` at the end.
    #[track_caller]
    pub fn next_message(&mut self) -> Option<Message> {
        while self.inbox.is_empty() && !self.ended {
            self.step();
        }
        self.inbox.pop_front()
    }

    #[track_caller]
    pub fn expect(&mut self, mid: u8) -> Message {
        let message = self.next_message().expect("the module ended the connection");
        assert_eq!(message.mid(), mid, "the wrong message");
        message
    }

    /// Collects `length` bytes that must come as Data.
    #[track_caller]
    pub fn receive_data(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = Vec::new();
        while bytes.len() < length {
            bytes.extend(self.expect(DATA).body());
        }
        bytes
    }

    /// Whether the module ends the connection soon.
    pub fn ends(&mut self) -> bool {
        self.link.ends_within(PATIENCE)
    }

    /// Whether the module soon ends the connection, or its device turns a Send away.
    pub fn is_stopped(&mut self) -> bool {
        std::iter::from_fn(|| self.link.poll(PATIENCE))
            .any(|event| matches!(event, Event::Ended | Event::Refused))
    }

    /// Takes what has arrived, unchecked: after a spoiled message there are no rules.
    pub fn catch_up(&mut self) {
        while let Some(event) = self.link.poll(Duration::from_millis(2)) {
            self.received += u32::from(matches!(event, Event::Message(_)));
        }
    }

    #[track_caller]
    fn step(&mut self) {
        let message = match self.link.event() {
            Event::Message(bytes) => Message(bytes),
            Event::Confirmed => return,
            Event::Ended | Event::Refused => {
                self.ended = true;
                return;
            }
            other => panic!("unexpected {other:?}"),
        };
        self.received += 1;
        assert_eq!(message.get(LEN) as usize, message.0.len(), "the module's Len");
        assert_eq!(message.get(MSEQ), self.received, "the module's MSeq");
        assert!(message.get(MSEQ_ACK) <= self.sent, "the module acknowledged what was not sent");
        assert!(message.get(LEN) <= BUFFER_SIZE, "the module overran a buffer");
        assert!(self.received <= self.their_limit, "the module exceeded its credits");
        self.our_limit = message.get(MSEQ_ACK) + message.get(BUFS);

        match message.mid() {
            // OFED keeps its buffers, and answers with their room for payload.
            CH_RCV_BUF if self.credits() >= 2 => {
                let room = BUFFER_SIZE - HEADER as u32;
                self.post(self.compose(CH_RCV_BUF_ACK, &room.to_be_bytes()));
            }
            CH_RCV_BUF => {}
            DATA if message.body().is_empty() => {}
            _ => self.inbox.push_back(message),
        }
        let unused = self.their_limit - self.received;
        if unused + unused / 2 < BUFFERS.into() && self.credits() >= 1 {
            self.post(self.compose(DATA, &[]));
        }
    }
}
