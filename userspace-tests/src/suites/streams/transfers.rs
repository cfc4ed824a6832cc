//! Moving data: sizes, both directions, full buffers, signals and lesser devices.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::Arc;
use std::thread;

use libc::{EAGAIN, MSG_DONTWAIT, POLLIN, SOL_TCP};
use nix::sys::sendfile::sendfile;
use nix::sys::signal::{SaFlags, Signal};
use socket2::Socket;

use super::{add_sized, errno, expect, EXCLUSIVE};
use crate::fixture::{has_zero_copy, parameter, pattern, Side, Transport};
use crate::suites::differential::sys::{self, opt};
use crate::suites::differential::{add_cases, file_with, small_buffers, Group, Needs, Run};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const THRESHOLD: usize = 64 * KIB;

pub fn register(group: &mut Group) {
    group.add_with("around_the_zero_copy_threshold", EXCLUSIVE, around_the_zero_copy_threshold);
    add_sized(group, "one_write_of_mib", [64, 2], |run, size| one_write(run, size * MIB));
    add_sized(group, "both_ends_send_mib", [16, 2], both_ends_send);
    let long = Needs { stock: true, soak: true, timeout: Some(900), ..Needs::NOTHING };
    group.add_with("both_ends_send_mib_256", long, |run| both_ends_send(run, 256));
    add_cases!(group;
        both_ends_write_before_reading, reader_never_reads, signal_in_a_zero_copy_send,
        spinning_reader, corked_header_and_file,
    );
    group.add_with("device_without_inlining", EXCLUSIVE, |run| {
        lesser_device(run, "sdp_inline_thresh", "inline sends");
    });
    group.add_with("device_without_fast_registration", EXCLUSIVE, |run| {
        lesser_device(run, "sdp_fmr_pool_size", "registrations");
    });
}

/// Reads to the end into an odd address, checks the data against `seed`, and returns its length.
fn check_stream(mut socket: &Socket, seed: u64) -> usize {
    let (mut buffer, mut total) = (vec![0; MIB + 3], 0);
    loop {
        let length = socket.read(&mut buffer[3..]).unwrap();
        if length == 0 {
            return total;
        }
        pattern::check(seed, total, &buffer[3..][..length]);
        total += length;
    }
}

/// Makes one write from an odd address.
fn one_write(run: &Run, size: usize) {
    let (client, server) = run.pair();
    let (writer, reader, mut buffer) = (client.raw(), server.raw(), vec![0; size + 1]);
    pattern::fill(1, 0, &mut buffer[1..]);
    let received = thread::scope(|scope| {
        let reader = scope.spawn(|| check_stream(reader, 1));
        expect(run, "written", writer.send(&buffer[1..]).unwrap(), size);
        writer.shutdown(Shutdown::Write).unwrap();
        reader.join().unwrap()
    });
    run.count_received(received);
    expect(run, "received", received, size);
}

/// How far one of the module's counters rises, on both sides together, during `work`.
fn rise(run: &Run, label: &str, work: impl FnOnce()) -> Option<u64> {
    let read = || Side::BOTH.iter().map(|side| side.stats()[label]).sum::<u64>();
    let before = (run.transport != Transport::Tcp).then(read);
    work();
    before.map(|before| read() - before)
}

fn around_the_zero_copy_threshold(run: &Run) {
    for size in [THRESHOLD - 1, THRESHOLD, THRESHOLD + 1, 640 * KIB] {
        if let Some(offers) = rise(run, "post_send SDP_MID_SRCAVAIL", || one_write(run, size)) {
            assert_eq!(
                offers > 0,
                size > THRESHOLD && has_zero_copy(),
                "{offers} offers for {size} bytes"
            );
        }
    }
}

fn both_ends_send(run: &Run, mebibytes: usize) {
    // One block, of a length that no buffer shares, is sent over and over: making data is slow.
    let (size, block) = (mebibytes * MIB, &pattern::bytes(2, MIB - 17));
    let (client, server) = run.pair();
    let pieces = move || (0..size).step_by(block.len()).map(move |at| block.len().min(size - at));
    let write = |mut socket: &Socket| {
        pieces().for_each(|length| socket.write_all(&block[..length]).unwrap());
        socket.shutdown(Shutdown::Write).unwrap();
    };
    let read = |mut socket: &Socket| {
        let mut buffer = vec![0; block.len()];
        for length in pieces() {
            buffer.fill(0);
            socket.read_exact(&mut buffer[..length]).unwrap();
            assert!(buffer[..length] == block[..length], "the data is damaged");
        }
        socket.read(&mut buffer).unwrap()
    };
    let ends = [client.raw(), server.raw()];
    let surplus = thread::scope(|scope| {
        ends.iter().for_each(|end| drop(scope.spawn(|| write(end))));
        ends.map(|end| scope.spawn(move || read(end))).map(|reader| reader.join().unwrap())
    });
    run.count_received(2 * size);
    expect(run, "bytes beyond the end", surplus, [0, 0]);
}

fn both_ends_write_before_reading(run: &Run) {
    let (client, server) = run.pair();
    let (data, ends) = (pattern::bytes(3, 100 * KIB), [client.raw(), server.raw()]);
    for end in ends {
        expect(run, "written", end.send(&data).unwrap(), data.len());
        end.shutdown(Shutdown::Write).unwrap();
    }
    expect(run, "received", ends.map(|end| check_stream(end, 3)), [data.len(); 2]);
    run.count_received(2 * data.len());
}

fn reader_never_reads(run: &Run) {
    let (client, server) = run.pair_with(|socket| socket.set_recv_buffer_size(16 * KIB).unwrap());
    let sent = client.fill();
    let held = sys::ioctl(server.raw(), sys::SIOCINQ).unwrap() as usize;
    let allowed = match run.transport {
        // The option reads as TCP has tuned it, and RDMA has its own default.
        Transport::Strict | Transport::Auto => MIB,
        _ => client.raw().send_buffer_size().unwrap(),
    };
    println!("{:?}: {sent} bytes taken, {held} at the reader, SO_SNDBUF {allowed}", run.transport);
    expect(run, "the reader holds little", held <= 128 * KIB, true);
    expect(run, "the sender holds its buffer", sent <= allowed + 256 * KIB, true);
}

fn signal_in_a_zero_copy_send(run: &Run) {
    const SIZE: usize = 4 * MIB;
    let (client, server) = run.pair_with(small_buffers);
    client.hide();
    server.hide();
    sys::catch(Signal::SIGUSR1, SaFlags::empty());
    let (data, sent) = (pattern::bytes(4, SIZE), Arc::new(AtomicUsize::new(0)));
    let count = sent.clone();
    let call = client.spawn("send is short", move |socket| {
        let mut data = data;
        count.store(socket.send(&data)?, Ordering::SeqCst);
        // What the call has counted must arrive as it was.
        data.fill(0);
        socket.shutdown(Shutdown::Write)?;
        Ok(count.load(Ordering::SeqCst) < SIZE)
    });
    let mut start = vec![0; 300 * KIB];
    server.raw().read_exact(&mut start).unwrap();
    run.interrupt(&call, Signal::SIGUSR1);
    server.raw().read_to_end(&mut start).unwrap();
    pattern::check(4, 0, &start);
    run.count_received(start.len());
    expect(run, "all that was counted arrives", start.len() == sent.load(Ordering::SeqCst), true);
}

fn spinning_reader(run: &Run) {
    const SENDS: usize = 300;
    let (client, server) = run.pair();
    let (mut shared, done) = (client.raw(), AtomicBool::new(false));
    thread::scope(|scope| {
        let (spinning, done) = (client.raw(), &done);
        scope.spawn(move || {
            while !done.load(Ordering::SeqCst) {
                assert_eq!(errno(sys::recv(spinning, 10, MSG_DONTWAIT)), Some(EAGAIN));
            }
        });
        pattern::bytes(5, SENDS * 100)
            .chunks(100)
            .for_each(|piece| shared.write_all(piece).unwrap());
        shared.shutdown(Shutdown::Write).unwrap();
        let received = check_stream(server.raw(), 5);
        done.store(true, Ordering::SeqCst);
        run.count_received(received);
        expect(run, "received", received, SENDS * 100);
    });
}

fn corked_header_and_file(run: &Run) {
    let (cork, (client, server)) = (opt!(SOL_TCP, TCP_CORK), run.pair());
    let (socket, file) = (client.raw(), file_with(b"the body"));
    cork.set(socket, 1).unwrap();
    socket.send(b"a header, ").unwrap();
    sendfile(socket, &file, Some(&mut 0), 8).unwrap();
    cork.set(socket, 0).unwrap();
    expect(run, "unsent", sys::ioctl(socket, sys::SIOCOUTQNSD).unwrap(), 0);
    server.wait_for(POLLIN);
    server.recv(100);
}

/// Setting `name` to zero makes the module treat every device as lacking what `counter` counts.
fn lesser_device(run: &Run, name: &str, counter: &str) {
    let _lacking = (run.transport != Transport::Tcp).then(|| parameter(name, 0));
    let uses = rise(run, counter, || [1, 640 * KIB].into_iter().for_each(|n| one_write(run, n)));
    assert_eq!(uses.unwrap_or(0), 0, "{counter}");
}
