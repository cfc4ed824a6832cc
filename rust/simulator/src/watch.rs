// SPDX-License-Identifier: GPL-2.0 OR MIT

//! Names the changes, crossings and cancels that one side's messages show, so that a test can
//! insist that its runs had them all.

use sdp_protocol::wire::{Message, Mode};
use sdp_protocol::Event;

#[derive(Default)]
pub struct Watch {
    /// Whether our SinkAvail is open, and whether it is cancelled.
    sink_avail: Option<bool>,
    /// Whether the last that we heard of the peer's sending was a SrcAvail, still unanswered.
    is_offered: bool,
}

impl Watch {
    pub fn see(&mut self, event: &Event) -> Option<&'static str> {
        use Message::*;
        match *event {
            Event::Sent(_, SinkAvail { .. }) => {
                (self.sink_avail, self.is_offered) = (Some(false), false)
            }
            Event::Sent(_, SinkAvailCancel) => self.sink_avail = Some(true),
            Event::Sent(_, RdmaRdCompl(_) | SendSm) => self.is_offered = false,
            Event::Sent(_, ModeChange { mode, from_sink }) => {
                return Some(match (mode, from_sink) {
                    (Mode::Buffered, _) => "to Buffered",
                    (Mode::Pipelined, _) => "to Pipelined",
                    (Mode::Combined, false) => "from Pipelined",
                    (Mode::Combined, true) => "from Buffered",
                })
            }
            Event::Received(_, SrcAvail { payload: 0, .. }) => {
                return match self.sink_avail {
                    Some(_) => Some("SrcAvail crosses SinkAvail"),
                    None => {
                        std::mem::replace(&mut self.is_offered, true).then_some("several SrcAvails")
                    }
                }
            }
            Event::Received(_, message) => {
                let ending = match (message, self.sink_avail?) {
                    (Data { payload: 1.., .. }, false) => "Data retires SinkAvail",
                    (Data { payload: 1.., .. }, true) => "Data crosses SinkAvailCancel",
                    (RdmaWrCompl(_), false) => "RdmaWrCompl",
                    (RdmaWrCompl(_), true) => "RdmaWrCompl crosses SinkAvailCancel",
                    (SinkCancelAck, _) => "SinkCancelAck",
                    (ModeChange { from_sink: false, .. }, _) => "ModeChange voids SinkAvail",
                    (DisConn, _) => "DisConn voids SinkAvail",
                    (SrcAvailCancel, _) => return Some("SrcAvailCancel crosses SinkAvail"),
                    _ => return None,
                };
                self.sink_avail = None;
                return Some(ending);
            }
            _ => {}
        }
        None
    }
}
