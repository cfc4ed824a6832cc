// SPDX-License-Identifier: GPL-2.0 OR MIT

//! The tests that read the captures. The runner skips them by this module's path.

use super::roce::{self, Content, Packet};
use super::search;
use super::transcript::{Operation, Transcript};
use sdp_protocol::wire::{Hello, HelloParams, Message};
use std::collections::BTreeMap;
use std::{env, fs};

const FOLDER: &str = "SDP_OFED_CAPTURES";

/// The packets of every capture, by the name of its file.
fn captures() -> BTreeMap<String, Vec<Packet>> {
    let folder = env::var_os(FOLDER).unwrap_or_else(|| panic!("{FOLDER} must name a folder"));
    let entries = fs::read_dir(&folder).unwrap_or_else(|error| panic!("{folder:?}: {error}"));
    let mut captures = BTreeMap::new();
    for path in entries.map(|entry| entry.unwrap().path()) {
        if path.extension().is_some_and(|extension| extension == "pcap") {
            let name = path.file_name().unwrap().to_string_lossy().into_owned();
            let packets = roce::read(&fs::read(&path).unwrap())
                .unwrap_or_else(|error| panic!("{name}: {error}"));
            let has_hello = packets.iter().any(|it| matches!(it.content, Content::Request(_)));
            assert!(has_hello, "{name} has no handshake");
            captures.insert(name, packets);
        }
    }
    assert!(!captures.is_empty(), "{folder:?} holds no capture");
    captures
}

#[test]
#[ignore = "needs captures of OFED, in the folder that SDP_OFED_CAPTURES names"]
fn the_decoder_reads_everything() {
    let (captures, mut counts) = (captures(), BTreeMap::<_, usize>::new());
    for (name, packets) in &captures {
        for packet in packets {
            let place = format!("{name}, frame {}", packet.frame);
            let kind = match &packet.content {
                Content::Request(bytes) => {
                    assert_eq!(Hello::parse(bytes).expect(&place).source.ip(), packet.source);
                    c"HELLO"
                }
                Content::Reply(bytes) => {
                    HelloParams::parse_ack(bytes).expect(&place);
                    c"HELLO_ACK"
                }
                Content::Send(bytes) => {
                    let (header, message) = Message::parse(bytes).expect(&place);
                    let mut emitted = vec![0; message.header_len()];
                    message.emit(&header, &mut emitted);
                    assert_eq!(emitted, bytes[..emitted.len()], "{place}: decoding loses a field");
                    message.name()
                }
                _ => continue,
            };
            *counts.entry(kind).or_default() += 1;
        }
    }
    let total: usize = counts.values().sum();
    println!("decoded {total} messages in {} captures: {counts:?}", captures.len());
}

#[test]
#[ignore = "needs captures of OFED, in the folder that SDP_OFED_CAPTURES names"]
fn the_model_sends_what_ofed_sent() {
    let (mut connections, mut messages, mut reads, mut failures) = (0, 0, 0, Vec::new());
    for (name, packets) in captures() {
        let Some(transcript) = Transcript::new(&packets) else { continue };
        if let Err(difference) = search::reproduce(&transcript) {
            failures.push(format!("{name}: {difference}"));
        }
        connections += 1;
        for output in &transcript.outputs {
            match output.operation {
                Operation::Send(..) => messages += 1,
                Operation::Read(_) => reads += 1,
            }
        }
    }
    assert!(failures.is_empty(), "the model differs from OFED:\n{}", failures.join("\n"));
    assert!(messages > 0, "OFED sends no message in any capture");
    println!("reproduced {messages} messages and {reads} Reads in {connections} connections");
}
