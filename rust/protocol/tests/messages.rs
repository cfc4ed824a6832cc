// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The messages of an established connection, byte for byte.

mod common;

use common::{hex, with};
use sdp_protocol::wire::{service_id, Extent, Header, Message, Mode, Sequence, HEADER_LEN};
use sdp_protocol::{Remote, Violation};

const DATA: &str = "ff 00 00 40 00 00 00 15  00 00 00 01 00 00 00 00   68 65 6c 6c 6f";
const SRC_AVAIL: &str = "fe 00 00 40 00 00 00 24  00 00 00 02 00 00 00 01
                         00 02 00 00 00 00 12 34  00 00 00 00 00 00 0f fc   61 62 63 64";

const BUFFER: Remote =
    Remote { key: 0x0506_0708, address: 0x090a_0b0c_0d0e_0f10, len: 0x0102_0304 };

/// Each message, with its MID and what follows its BSDH.
const LAYOUTS: [(Message, u8, &str); 22] = [
    (Message::RdmaWrCompl(131_068), 0x05, "00 01 ff fc"),
    (Message::ModeChange { mode: Mode::Buffered, from_sink: false }, 0x07, "00 00 00 00"),
    (Message::ModeChange { mode: Mode::Pipelined, from_sink: false }, 0x07, "20 00 00 00"),
    (Message::ModeChange { mode: Mode::Combined, from_sink: true }, 0x07, "90 00 00 00"),
    (Message::SinkAvailCancel, 0x09, ""),
    (Message::SinkCancelAck, 0x0a, ""),
    (
        Message::SinkAvail { buffer: BUFFER, non_discards: 0x1112_1314 },
        0xfd,
        "01 02 03 04 05 06 07 08  09 0a 0b 0c 0d 0e 0f 10  11 12 13 14",
    ),
    (
        Message::Map(Extent { offset: 0x1112_1314_1516_1718, buffer: BUFFER, continues: true }),
        0x43,
        "01 02 03 04 05 06 07 08  09 0a 0b 0c 0d 0e 0f 10  11 12 13 14 15 16 17 18  00 00 00 01",
    ),
    (
        Message::Unmap { offset: 0x0102, len: 0x0304 },
        0x44,
        "00 00 00 00 00 00 01 02  00 00 00 00 00 00 03 04",
    ),
    (Message::UnmapAck, 0x45, ""),
    (Message::DisConn, 0x02, ""),
    (Message::AbortConn, 0x03, ""),
    (Message::SendSm, 0x04, ""),
    (Message::RdmaRdCompl(131_068), 0x06, "00 01 ff fc"),
    (Message::SrcAvailCancel, 0x08, ""),
    (Message::ChRcvBuf(32768), 0x0b, "00 00 80 00"),
    (Message::ChRcvBufAck(0x0102_0304), 0x0c, "01 02 03 04"),
    (Message::Switch(0x0102_0304_0506_0708), 0x40, "01 02 03 04 05 06 07 08"),
    (Message::PathProbe(0), 0x41, ""),
    (Message::Ping, 0x42, ""),
    (
        Message::SrcAvail { buffer: BUFFER, payload: 1 },
        0xfe,
        "01 02 03 04 05 06 07 08  09 0a 0b 0c 0d 0e 0f 10  00",
    ),
    (Message::UPDATE, 0xff, ""),
];

fn header(credits: u16, sequence: u32, acknowledged: u32) -> Header {
    let (sequence, acknowledged) = (Sequence(sequence), Sequence(acknowledged));
    Header { credits, sequence, acknowledged, ..Header::default() }
}

fn encode(header: &Header, message: Message, payload: &[u8]) -> Vec<u8> {
    let mut bytes = [&vec![0xaa; message.header_len()], payload].concat();
    message.emit(header, &mut bytes);
    bytes
}

fn sample(message: Message) -> Vec<u8> {
    encode(&header(1, 2, 3), message, &vec![0; message.payload()])
}

/// Cuts or pads a message, and makes its Len agree.
fn resized(mut bytes: Vec<u8>, len: usize) -> Vec<u8> {
    bytes.resize(len, 0);
    with(&bytes, 4, &(len as u32).to_be_bytes())
}

fn src_avail(len: u32, address: u64, payload: usize) -> Result<(), Violation> {
    let buffer = Remote { key: 0, address, len };
    Message::parse(&sample(Message::SrcAvail { buffer, payload })).map(drop)
}

#[test]
fn data_example() {
    let (header, message) = (header(64, 1, 0), Message::Data { payload: 5, urgent: false });
    assert_eq!(encode(&header, message, b"hello"), hex(DATA));
    assert_eq!(Message::parse(&hex(DATA)), Ok((header, message)));
}

#[test]
fn src_avail_example() {
    let buffer = Remote { key: 0x1234, address: 0xffc, len: 131_072 };
    let (header, message) = (header(64, 2, 1), Message::SrcAvail { buffer, payload: 4 });
    assert_eq!(encode(&header, message, b"abcd"), hex(SRC_AVAIL));
    assert_eq!(Message::parse(&hex(SRC_AVAIL)), Ok((header, message)));
}

#[test]
fn every_message_has_its_layout() {
    let header = header(0xa1a2, 0xb1b2_b3b4, 0xc1c2_c3c4);
    for (message, id, body) in LAYOUTS {
        let len = HEADER_LEN + hex(body).len();
        let bytes =
            hex(&format!("{id:02x} 00 a1 a2 00 00 00 {len:02x} b1 b2 b3 b4 c1 c2 c3 c4 {body}"));
        assert_eq!(encode(&header, message, &vec![0; message.payload()]), bytes);
        assert_eq!(Message::parse(&bytes), Ok((header, message)));
    }
}

#[test]
fn a_path_probe_is_padding_and_no_payload() {
    let bytes = hex("41 00 00 08 00 00 00 13  00 00 00 01 00 00 00 00   aa aa aa");
    let (header, message) = (header(8, 1, 0), Message::PathProbe(3));
    assert_eq!(encode(&header, message, b""), bytes);
    assert_eq!(Message::parse(&bytes), Ok((header, message)));
    assert_eq!(message.payload(), 0);
}

#[test]
fn urgent_flags_are_independent() {
    for (flags, urgent, urgent_pending) in [(1, true, false), (2, false, true), (3, true, true)] {
        let header = Header { urgent_pending, ..header(64, 1, 0) };
        let (message, bytes) =
            (Message::Data { payload: 5, urgent }, with(&hex(DATA), 1, &[flags]));
        assert_eq!(encode(&header, message, b"hello"), bytes);
        assert_eq!(Message::parse(&bytes), Ok((header, message)));
    }
}

#[test]
fn req_pipe_has_its_bit() {
    let (header, message) = (
        Header { requests_pipeline: true, ..header(64, 1, 0) },
        Message::Data { payload: 5, urgent: false },
    );
    assert_eq!(encode(&header, message, b"hello"), with(&hex(DATA), 1, &[4]));
    assert_eq!(Message::parse(&with(&hex(DATA), 1, &[4])), Ok((header, message)));
}

#[test]
fn other_flags_are_ignored() {
    for (message, ..) in LAYOUTS {
        let flagged = with(&sample(message), 1, &[0xf8]);
        assert_eq!(Message::parse(&flagged), Ok((header(1, 2, 3), message)));
    }
}

#[test]
fn other_types_are_refused() {
    for id in (0..=u8::MAX).filter(|&id| LAYOUTS.iter().all(|layout| layout.1 != id)) {
        for len in [16, 20, 24, 36] {
            let bytes = resized(with(&hex(DATA), 0, &[id]), len);
            assert_eq!(Message::parse(&bytes), Err(Violation::Type), "MID {id:#x}");
        }
    }
}

#[test]
fn truncated_headers_are_refused() {
    for (message, ..) in LAYOUTS {
        for len in 0..message.header_len() {
            assert_eq!(Message::parse(&sample(message)[..len]), Err(Violation::Length));
        }
        for len in 8..message.header_len() {
            assert_eq!(Message::parse(&resized(sample(message), len)), Err(Violation::Length));
        }
    }
}

#[test]
fn len_must_agree() {
    for (message, ..) in LAYOUTS {
        let right = message.wire_len() as u32;
        for wrong in [0, right - 1, right + 1, right + 0x1_0000, u32::MAX] {
            let bytes = with(&sample(message), 4, &wrong.to_be_bytes());
            assert_eq!(Message::parse(&bytes), Err(Violation::Length), "{message:?} of {wrong}");
        }
    }
}

#[test]
fn control_messages_have_no_payload() {
    for (message, ..) in LAYOUTS.into_iter().filter(|layout| layout.1 <= 0x40) {
        let bytes = resized(sample(message), message.wire_len() + 1);
        assert_eq!(Message::parse(&bytes), Err(Violation::Length), "{message:?}");
    }
}

#[test]
fn urgent_data_needs_a_byte() {
    assert_eq!(Message::parse(&with(&sample(Message::UPDATE), 1, &[1])), Err(Violation::Field));
}

#[test]
fn src_avail_limits() {
    assert_eq!(src_avail(1, 0, 1), Ok(()));
    assert_eq!(src_avail(1 << 31, u64::MAX - (1 << 31), 1), Ok(()));
    assert_eq!(src_avail(100, 0, 0), Ok(()));
    assert_eq!(src_avail(0, 0, 0), Err(Violation::Field));
    assert_eq!(src_avail(0, 0, 1), Err(Violation::Field));
    assert_eq!(src_avail(4, 0, 5), Err(Violation::Field));
    assert_eq!(src_avail((1 << 31) + 1, 0, 1), Err(Violation::Field));
    assert_eq!(src_avail(100, u64::MAX - 50, 1), Err(Violation::Field));
}

#[test]
fn emit_stays_inside_a_short_buffer() {
    for (message, ..) in LAYOUTS {
        let mut bytes = [0; 7];
        message.emit(&header(1, 2, 3), &mut bytes);
        assert_eq!(bytes, [message.id(), 0, 0, 1, 0, 0, 0]);
    }
}

#[test]
fn sequences_wrap() {
    let (last, first) = (Sequence(u32::MAX), Sequence(0));
    assert_eq!((last.next(), first.previous(), first.since(last)), (first, last, 1));
    assert!(first.covers(last) && first.covers(first) && !last.covers(first));
}

#[test]
fn service_ids() {
    assert_eq!([0, 5001, 65535].map(service_id), [0x1_0000, 0x1_1389, 0x1_ffff]);
}
