//! SDP's messages as plain bytes. They share no code with the module, and any field may be spoiled.

use super::link::{field, set_field};
use std::net::Ipv4Addr;

pub const HELLO: u8 = 0x00;
pub const HELLO_ACK: u8 = 0x01;
pub const DISCONN: u8 = 0x02;
pub const ABORT_CONN: u8 = 0x03;
pub const SEND_SM: u8 = 0x04;
pub const RDMA_WR_COMPL: u8 = 0x05;
pub const RDMA_RD_COMPL: u8 = 0x06;
pub const MODE_CHANGE: u8 = 0x07;
pub const SRC_AVAIL_CANCEL: u8 = 0x08;
pub const SINK_AVAIL_CANCEL: u8 = 0x09;
pub const SINK_CANCEL_ACK: u8 = 0x0a;
pub const CH_RCV_BUF: u8 = 0x0b;
pub const CH_RCV_BUF_ACK: u8 = 0x0c;
pub const MAP: u8 = 0x43;
pub const UNMAP: u8 = 0x44;
pub const UNMAP_ACK: u8 = 0x45;
pub const SINK_AVAIL: u8 = 0xfd;
pub const SRC_AVAIL: u8 = 0xfe;
pub const DATA: u8 = 0xff;

pub const HEADER: usize = 16;

/// The number and size of late OFED's receive buffers.
pub const BUFFERS: u16 = 64;
pub const BUFFER_SIZE: u32 = 32784;

/// A field's offset and size.
#[derive(Clone, Copy)]
pub struct Field(usize, usize);

pub const MID: Field = Field(0, 1);
pub const FLAGS: Field = Field(1, 1);
pub const BUFS: Field = Field(2, 2);
pub const LEN: Field = Field(4, 4);
pub const MSEQ: Field = Field(8, 4);
pub const MSEQ_ACK: Field = Field(12, 4);
/// The count or size that follows the header of most control messages.
pub const ARGUMENT: Field = Field(16, 4);
pub const VERSION: Field = Field(16, 1);
pub const IP_VERSION: Field = Field(17, 1);
pub const MAX_ADVERTS: Field = Field(19, 1);
pub const DES_REM_RCV_SZ: Field = Field(20, 4);
pub const ACT_RCV_SZ: Field = Field(20, 4);
pub const LOCAL_RCV_SZ: Field = Field(24, 4);
pub const PORT: Field = Field(28, 2);
pub const SOURCE_IPV4: Field = Field(44, 4);
pub const DESTINATION_IPV4: Field = Field(60, 4);
/// The marker's purpose: 0 for a connection over the fabric, 1 for one within a host.
pub const PURPOSE: Field = Field(69, 1);
pub const CAPABILITIES: Field = Field(70, 2);

/// The peer's own port in its Hellos.
pub const OWN_PORT: u16 = 40000;

#[derive(Clone, Debug)]
pub struct Message(pub Vec<u8>);

impl Message {
    /// A well-formed message that still lacks its sequence numbers.
    pub fn new(mid: u8, body: &[u8]) -> Message {
        let message = Message([&[0; HEADER], body].concat());
        message.with(MID, mid).with(BUFS, BUFFERS).with(LEN, (HEADER + body.len()) as u32)
    }

    /// OFED's Hello.
    pub fn hello(source: Ipv4Addr, destination: Ipv4Addr) -> Message {
        Message::new(HELLO, &[0; 76])
            .with(VERSION, 0x22_u8)
            .with(IP_VERSION, 0x40_u8)
            .with(MAX_ADVERTS, 1_u8)
            .with(DES_REM_RCV_SZ, BUFFER_SIZE)
            .with(LOCAL_RCV_SZ, BUFFER_SIZE)
            .with(PORT, OWN_PORT)
            .with(SOURCE_IPV4, source)
            .with(DESTINATION_IPV4, destination)
    }

    /// OFED's HelloAck.
    pub fn hello_ack() -> Message {
        let ack = Message::new(HELLO_ACK, &[0; 180]);
        ack.with(VERSION, 0x22_u8).with(MAX_ADVERTS, 1_u8).with(ACT_RCV_SZ, BUFFER_SIZE)
    }

    /// Adds the marker of a peer that is this module, and serves SrcAvail.
    pub fn marked(mut self) -> Message {
        self.0[64..76].copy_from_slice(b"RS\0\0\x01\0\0\x01\0\0dp");
        self
    }

    pub fn is_marked(&self) -> bool {
        self.0.get(64..66) == Some(b"RS")
    }

    pub fn with(mut self, Field(offset, size): Field, value: impl Into<u32>) -> Message {
        set_field(&mut self.0, offset, size, value.into());
        self
    }

    pub fn cut(mut self, length: usize) -> Message {
        self.0.truncate(length);
        self
    }

    pub fn get(&self, Field(offset, size): Field) -> u32 {
        field(&self.0, offset, size) as u32
    }

    pub fn mid(&self) -> u8 {
        self.0[0]
    }

    pub fn body(&self) -> &[u8] {
        &self.0[HEADER..]
    }
}

/// The body of a SrcAvail. Length and address include the inline bytes.
#[derive(Clone, Debug)]
pub struct Advert {
    pub length: u32,
    pub key: u32,
    pub address: u64,
    pub inline: Vec<u8>,
}

impl Advert {
    #[track_caller]
    pub fn parse(message: &Message) -> Advert {
        assert_eq!(message.mid(), SRC_AVAIL);
        let body = message.body();
        let (length, key) = (field(body, 0, 4) as u32, field(body, 4, 4) as u32);
        Advert { length, key, address: field(body, 8, 8), inline: body[16..].to_vec() }
    }

    pub fn body(&self) -> Vec<u8> {
        let Advert { length, key, address, inline } = self;
        [&length.to_be_bytes()[..], &key.to_be_bytes(), &address.to_be_bytes(), inline].concat()
    }

    /// The address and length of what must be fetched with Reads.
    pub fn rest(&self) -> (u64, u32) {
        (self.address + self.inline.len() as u64, self.length - self.inline.len() as u32)
    }
}
