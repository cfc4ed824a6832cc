// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The messages of an established connection. One Send carries one.

use super::super::error::Violation;
use super::cursor::{Reader, Writer};
use super::remote::Remote;

/// The length of the header that begins every message, the BSDH.
pub const HEADER_LEN: usize = 16;
/// The length of a SrcAvail without its payload.
pub const SRC_AVAIL_LEN: usize = 32;
/// The most SrcAvails that are open at once, in Pipelined mode.
pub const MAX_ADVERTS: usize = 4;

const OOB_PRESENT: u8 = 0x01;
const OOB_PENDING: u8 = 0x02;
const REQ_PIPE: u8 = 0x04;
/// In ModeChange: it is about the recipient's sending half.
const FROM_SINK: u8 = 0x80;
const MAX_ADVERTISED: u32 = 1 << 31;

/// An MSeq, which wraps.
#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
pub struct Sequence(pub u32);

impl Sequence {
    /// The number after this one.
    pub const fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    /// The number before this one.
    pub const fn previous(self) -> Self {
        Self(self.0.wrapping_sub(1))
    }

    /// How many messages follow `earlier`, up to and including this one.
    pub const fn since(self, earlier: Self) -> u32 {
        self.0.wrapping_sub(earlier.0)
    }

    /// Whether this number is `other`, or less than half the space after it.
    pub const fn covers(self, other: Self) -> bool {
        self.since(other) < 1 << 31
    }
}

/// The part of the BSDH that every message fills in the same way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// Bufs: receive buffers that the sender has posted and not used.
    pub credits: u16,
    /// MSeq: this message's number.
    pub sequence: Sequence,
    /// MSeqAck: the last message that the sender received.
    pub acknowledged: Sequence,
    /// OOB_PEND: an urgent byte is in this message or follows soon.
    pub urgent_pending: bool,
    /// REQ_PIPE: in Pipelined mode, the sender would advertise its reader's buffers.
    pub requests_pipeline: bool,
}

/// The transfers that one direction of a connection allows.
#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq)]
pub enum Mode {
    /// Only Data.
    Buffered = 0,
    /// Data, and one SrcAvail at a time.
    #[default]
    Combined = 1,
    /// Data, several SrcAvails, and SinkAvail.
    Pipelined = 2,
}

/// A part of a mapping, under one key.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq)]
pub struct Extent {
    /// The offset by which writers name its first byte.
    pub offset: u64,
    /// Its memory.
    pub buffer: Remote,
    /// Whether the mapping goes on in another.
    pub continues: bool,
}

impl Extent {
    /// The offset after its last byte.
    pub const fn end(&self) -> u64 {
        self.offset.saturating_add(self.buffer.len as u64)
    }
}

/// A message's type and fields. Its payload, if any, follows [`Message::header_len`] bytes in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// The end of the stream.
    DisConn,
    /// A reset, after DisConn.
    AbortConn,
    /// The sink will read no more of the advertisement: send the rest as Data.
    SendSm,
    /// The sink has read this many more bytes.
    RdmaRdCompl(u32),
    /// The source has written this many bytes to the sink's buffer, and has finished with it.
    RdmaWrCompl(u32),
    /// A direction is in another mode from here on.
    ModeChange {
        /// The new mode.
        mode: Mode,
        /// Whether that is the direction in which the recipient sends.
        from_sink: bool,
    },
    /// The source withdraws its advertisements.
    SrcAvailCancel,
    /// The sink withdraws its advertisement.
    SinkAvailCancel,
    /// The source has dropped that advertisement unused.
    SinkCancelAck,
    /// The source asks for receive buffers of this size.
    ChRcvBuf(u32),
    /// The sink's buffers now have this size.
    ChRcvBufAck(u32),
    /// Our own: its sender wrote so many bytes of the stream to TCP, and the rest follow here.
    Switch(u64),
    /// Our own: a message with so many bytes of padding, to prove that full packets get through.
    PathProbe(usize),
    /// Our own: asks for any message in return, as a sign of life.
    Ping,
    /// Our own: the recipient may write to this part of a mapping.
    Map(Extent),
    /// Our own: a mapping ends.
    Unmap {
        /// Its first offset.
        offset: u64,
        /// Its length.
        len: u64,
    },
    /// Our own: no more Writes follow to the oldest mapping that has ended.
    UnmapAck,
    /// The sink advertises a buffer.
    SinkAvail {
        /// The buffer.
        buffer: Remote,
        /// The messages with payload that the sink has had, but for those that retired a SinkAvail.
        non_discards: u32,
    },
    /// The source advertises a buffer, whose first bytes in Combined mode are this message's payload.
    SrcAvail {
        /// The whole buffer.
        buffer: Remote,
        /// The length of the payload.
        payload: usize,
    },
    /// Bytes of the stream or, without any, an update of credits.
    Data {
        /// The length of the payload.
        payload: usize,
        /// OOB_PRES: its last byte is urgent.
        urgent: bool,
    },
}

impl Message {
    /// A message that only updates credits.
    pub const UPDATE: Self = Self::Data { payload: 0, urgent: false };

    /// The MID.
    #[inline(always)]
    pub const fn id(&self) -> u8 {
        match self {
            Self::DisConn => 0x02,
            Self::AbortConn => 0x03,
            Self::SendSm => 0x04,
            Self::RdmaWrCompl(_) => 0x05,
            Self::RdmaRdCompl(_) => 0x06,
            Self::ModeChange { .. } => 0x07,
            Self::SrcAvailCancel => 0x08,
            Self::SinkAvailCancel => 0x09,
            Self::SinkCancelAck => 0x0a,
            Self::ChRcvBuf(_) => 0x0b,
            Self::ChRcvBufAck(_) => 0x0c,
            Self::Switch(_) => 0x40,
            Self::PathProbe(_) => 0x41,
            Self::Ping => 0x42,
            Self::Map(_) => 0x43,
            Self::Unmap { .. } => 0x44,
            Self::UnmapAck => 0x45,
            Self::SinkAvail { .. } => 0xfd,
            Self::SrcAvail { .. } => 0xfe,
            Self::Data { .. } => 0xff,
        }
    }

    /// The length of the BSDH and the type's own header together.
    #[inline(always)]
    pub const fn header_len(&self) -> usize {
        match self {
            Self::RdmaRdCompl(_)
            | Self::ChRcvBuf(_)
            | Self::ChRcvBufAck(_)
            | Self::RdmaWrCompl(_)
            | Self::ModeChange { .. } => HEADER_LEN + 4,
            Self::Unmap { .. } => HEADER_LEN + 16,
            Self::SinkAvail { .. } => HEADER_LEN + 20,
            Self::Map(_) => HEADER_LEN + 28,
            Self::Switch(_) => HEADER_LEN + 8,
            Self::PathProbe(padding) => HEADER_LEN.saturating_add(*padding),
            Self::SrcAvail { .. } => SRC_AVAIL_LEN,
            _ => HEADER_LEN,
        }
    }

    /// The number of the stream's bytes in the message.
    pub const fn payload(&self) -> usize {
        match *self {
            Self::SrcAvail { payload, .. } | Self::Data { payload, .. } => payload,
            _ => 0,
        }
    }

    /// The length of the whole message.
    #[inline(always)]
    pub const fn wire_len(&self) -> usize {
        self.header_len().saturating_add(self.payload())
    }

    /// Checks and decodes a whole message.
    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Result<(Header, Self), Violation> {
        let (first, rest) = bytes.split_first_chunk::<HEADER_LEN>().ok_or(Violation::Length)?;
        let mut reader = Reader(first);
        let (id, flags, credits, len) = (reader.u8()?, reader.u8()?, reader.u16()?, reader.u32()?);
        let header = Header {
            credits,
            sequence: Sequence(reader.u32()?),
            acknowledged: Sequence(reader.u32()?),
            urgent_pending: flags & OOB_PENDING != 0,
            requests_pipeline: flags & REQ_PIPE != 0,
        };
        let message = match id {
            0xff => Self::Data { payload: rest.len(), urgent: flags & OOB_PRESENT != 0 },
            _ => Self::parse_control(id, Reader(rest))?,
        };
        if len as usize != bytes.len() || message.wire_len() != bytes.len() {
            return Err(Violation::Length);
        }
        if matches!(message, Self::Data { payload: 0, urgent: true }) {
            return Err(Violation::Field);
        }
        Ok((header, message))
    }

    fn parse_control(id: u8, mut reader: Reader<'_>) -> Result<Self, Violation> {
        Ok(match id {
            0x02 => Self::DisConn,
            0x03 => Self::AbortConn,
            0x04 => Self::SendSm,
            0x05 => Self::RdmaWrCompl(reader.u32()?),
            0x06 => Self::RdmaRdCompl(reader.u32()?),
            0x07 => Self::parse_mode_change(reader)?,
            0x08 => Self::SrcAvailCancel,
            0x09 => Self::SinkAvailCancel,
            0x0a => Self::SinkCancelAck,
            0x0b => Self::ChRcvBuf(reader.u32()?),
            0x0c => Self::ChRcvBufAck(reader.u32()?),
            0x40 => Self::Switch(reader.u64()?),
            0x41 => Self::PathProbe(reader.0.len()),
            0x42 => Self::Ping,
            0x43 => Self::parse_map(reader)?,
            0x44 => Self::Unmap { offset: reader.u64()?, len: reader.u64()? },
            0x45 => Self::UnmapAck,
            0xfd => {
                Self::SinkAvail { buffer: parse_buffer(&mut reader)?, non_discards: reader.u32()? }
            }
            0xfe => Self::parse_src_avail(reader)?,
            _ => return Err(Violation::Type),
        })
    }

    fn parse_src_avail(mut reader: Reader<'_>) -> Result<Self, Violation> {
        let (buffer, payload) = (parse_buffer(&mut reader)?, reader.0.len());
        (payload <= buffer.len as usize)
            .then_some(Self::SrcAvail { buffer, payload })
            .ok_or(Violation::Field)
    }

    fn parse_mode_change(mut reader: Reader<'_>) -> Result<Self, Violation> {
        let [first, rest @ ..] = reader.bytes::<4>()?;
        let mode = match (first & !FROM_SINK, rest) {
            (0x00, [0, 0, 0]) => Mode::Buffered,
            (0x10, [0, 0, 0]) => Mode::Combined,
            (0x20, [0, 0, 0]) => Mode::Pipelined,
            _ => return Err(Violation::Field),
        };
        Ok(Self::ModeChange { mode, from_sink: first & FROM_SINK != 0 })
    }

    fn parse_map(mut reader: Reader<'_>) -> Result<Self, Violation> {
        let (buffer, offset, continues) =
            (parse_buffer(&mut reader)?, reader.u64()?, reader.u32()?);
        if continues > 1 || offset.checked_add(buffer.len.into()).is_none() {
            return Err(Violation::Field);
        }
        Ok(Self::Map(Extent { offset, buffer, continues: continues == 1 }))
    }

    /// Writes the headers to the start of `bytes`, and leaves the payload's place alone.
    #[inline(always)]
    pub fn emit(&self, header: &Header, bytes: &mut [u8]) {
        let present = if matches!(self, Self::Data { urgent: true, .. }) { OOB_PRESENT } else { 0 };
        let pending = if header.urgent_pending { OOB_PENDING } else { 0 };
        let pipe = if header.requests_pipeline { REQ_PIPE } else { 0 };
        let mut writer = Writer(bytes);
        writer
            .put([self.id(), present | pending | pipe])
            .put(header.credits.to_be_bytes())
            .put((self.wire_len() as u32).to_be_bytes())
            .put(header.sequence.0.to_be_bytes())
            .put(header.acknowledged.0.to_be_bytes());
        match *self {
            Self::RdmaRdCompl(value)
            | Self::RdmaWrCompl(value)
            | Self::ChRcvBuf(value)
            | Self::ChRcvBufAck(value) => writer.put(value.to_be_bytes()),
            Self::ModeChange { mode, from_sink } => {
                writer.put([((mode as u8) << 4) | if from_sink { FROM_SINK } else { 0 }, 0, 0, 0])
            }
            Self::Switch(count) => writer.put(count.to_be_bytes()),
            Self::Map(Extent { offset, buffer, continues }) => emit_buffer(&mut writer, buffer)
                .put(offset.to_be_bytes())
                .put([0, 0, 0, continues.into()]),
            Self::Unmap { offset, len } => writer.put(offset.to_be_bytes()).put(len.to_be_bytes()),
            Self::SinkAvail { buffer, non_discards } => {
                emit_buffer(&mut writer, buffer).put(non_discards.to_be_bytes())
            }
            Self::SrcAvail { buffer, .. } => emit_buffer(&mut writer, buffer),
            _ => &mut writer,
        };
    }
}

fn parse_buffer(reader: &mut Reader<'_>) -> Result<Remote, Violation> {
    let buffer = Remote { len: reader.u32()?, key: reader.u32()?, address: reader.u64()? };
    let wraps = buffer.address.checked_add(buffer.len.into()).is_none();
    ((1..=MAX_ADVERTISED).contains(&buffer.len) && !wraps).then_some(buffer).ok_or(Violation::Field)
}

fn emit_buffer<'w, 'b>(writer: &'w mut Writer<'b>, buffer: Remote) -> &'w mut Writer<'b> {
    writer
        .put(buffer.len.to_be_bytes())
        .put(buffer.key.to_be_bytes())
        .put(buffer.address.to_be_bytes())
}
