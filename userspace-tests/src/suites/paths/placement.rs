//! `sdp_iomap`, `sdp_iounmap` and `sdp_iowrite`.

use super::add;
use crate::abi::SDP_IOMAP_MAX;
use crate::fixture::launch::{command, run};
use crate::fixture::{
    eventually, parameter, pattern, switch_after_bytes, Background, Side, Transport,
};
use crate::testbed::errno;
use crate::testbed::fabric::Fabric;
use crate::testbed::flow::{bytes, ping, verify};
use crate::testbed::ledger::Ledger;
use crate::testbed::sender::wait_for;
use crate::testbed::sys::{self, Region, PAGE};
use crate::Registry;
use libc::{
    EEXIST, EFAULT, EINVAL, ENOMEM, ENOSPC, ENOTCONN, ENXIO, EOPNOTSUPP, EPIPE, PROT_NONE,
    PROT_WRITE,
};
use nix::poll::PollFlags;
use nix::sys::resource::{setrlimit, Resource};
use sdp_iomap::iowrite;
use socket2::Socket;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::process::Stdio;
use std::thread;

const MIB: usize = 1 << 20;
const SIZE: usize = 256 << 10;

type Body = fn(&Fabric, &Ledger);

pub fn register(tests: &mut Registry) {
    let both: [(_, Body); 5] = [
        ("writes_are_ordered_with_the_stream", writes_are_ordered_with_the_stream),
        ("a_write_outside_fails_and_the_stream_lives", a_write_outside_fails),
        ("unmapping_races_writes", unmapping_races_writes),
        ("closing_unmaps", closing_unmaps),
        ("munmap_fork_and_exit", munmap_fork_and_exit),
    ];
    let native: [(_, Body); 8] = [
        ("a_mapping_spans_windows", a_mapping_spans_windows),
        ("a_mapped_source_is_not_pinned_again", a_mapped_source_is_not_pinned_again),
        ("a_nonblocking_writer_copies", a_nonblocking_writer_copies),
        ("mappings_are_limited", mappings_are_limited),
        ("mappings_are_locked_memory", mappings_are_locked_memory),
        ("bad_arguments", bad_arguments),
        ("needs_rdma", needs_rdma),
        ("examples", examples),
    ];
    for (name, body) in both.into_iter().chain(native) {
        add(tests, &format!("placement::{name}"), Transport::Sdp, body);
    }
    for (name, body) in both {
        add(tests, &format!("placement::{name}"), Transport::Strict, body);
    }
}

/// Sends a byte, which puts all that `from` did before it in effect at `to`.
fn tell(from: &Socket, mut to: &Socket) {
    from.send(b"!").unwrap();
    to.read_exact(&mut [0]).unwrap();
}

/// A connection whose server has mapped zeroed memory at offset 0.
fn mapped(fabric: &Fabric, size: usize) -> (Socket, Socket, Region) {
    let ((client, server), region) = (fabric.pair(), Region::new(size));
    assert_eq!(region.map(&server, region.whole(), PROT_WRITE, 0).unwrap(), 0);
    tell(&server, &client);
    (client, server, region)
}

#[track_caller]
fn put(socket: &Socket, data: &[u8], offset: usize) {
    assert_eq!(iowrite(socket, data, offset as i64, 0).unwrap(), data.len());
}

fn is_zero(region: &Region) -> bool {
    region.with(region.whole(), |data| data.iter().all(|&byte| byte == 0))
}

fn writes_are_ordered_with_the_stream(fabric: &Fabric, _: &Ledger) {
    let (client, server, region) = mapped(fabric, SIZE);
    let (mut expected, mut random) = (vec![0; SIZE], fastrand::Rng::with_seed(5));
    for round in 0..12 {
        for length in [1, 100, 5000, 40_000, 100_000] {
            let (offset, mut data) =
                (random.usize(..=SIZE - length), bytes(round * 999 + length, length).to_vec());
            put(&client, &data, offset);
            expected[offset..][..length].copy_from_slice(&data);
            data.fill(0);
        }
        tell(&client, &server);
        assert!(region.with(0..SIZE, |data| data == expected));
    }
    assert_eq!(fabric.near.count("tx_iowrite_bytes"), 12 * 145_101);
    assert_eq!(fabric.near.count("tx_iowrite_copied_bytes"), 12 * 45_101);
    assert_eq!(fabric.far.count("rx_bytes"), 12);
}

fn a_write_outside_fails(fabric: &Fabric, _: &Ledger) {
    let ((client, server), region) = (fabric.pair(), Region::new(3 * PAGE));
    // The first two touch, and the third is not the peer's.
    region.map(&server, 0..PAGE, PROT_WRITE, 1000).unwrap();
    region.map(&server, PAGE..2 * PAGE, PROT_WRITE, 1000 + PAGE as i64).unwrap();
    region.map(&server, 2 * PAGE..3 * PAGE, PROT_NONE, 100_000).unwrap();
    tell(&server, &client);
    let end = 1000 + 2 * PAGE as i64;
    for (offset, length) in [
        (0, 1),
        (999, 2),
        (1000, PAGE + 1),
        (end - 1, 2),
        (end, 1),
        (100_000, 1),
        (1000, SIZE),
        (i64::MAX, 2),
    ] {
        assert_eq!(
            errno(iowrite(&client, bytes(0, length), offset, 0)),
            ENXIO,
            "{length} at {offset}"
        );
    }
    tell(&client, &server);
    assert!(is_zero(&region));
    put(&client, bytes(0, PAGE), 1000 + PAGE);
    tell(&client, &server);
    region.with(PAGE..2 * PAGE, |data| verify(0, data));
}

fn unmapping_races_writes(fabric: &Fabric, _: &Ledger) {
    let ((client, server), region) = (fabric.pair(), Region::new(SIZE));
    for length in [8, 30_000, SIZE] {
        region.map(&server, 0..SIZE, PROT_WRITE, 0).unwrap();
        tell(&server, &client);
        let before = fabric.near.count("tx_iowrite_bytes");
        thread::scope(|scope| {
            let writer = scope.spawn(|| loop {
                if let Err(error) = iowrite(&client, bytes(0, length), 0, 0) {
                    break error.raw_os_error();
                }
            });
            eventually("some writes", || {
                fabric.near.count("tx_iowrite_bytes") > before + 2 * length as u64
            });
            region.unmap(&server, 0..SIZE).unwrap();
            region.put(0, &vec![0; SIZE]);
            assert_eq!(writer.join().unwrap(), Some(ENXIO));
        });
        tell(&client, &server);
        assert!(is_zero(&region));
    }
    assert_eq!(fabric.count("resets"), 0);
}

/// What the socket had queued is still delivered.
fn closing_unmaps(fabric: &Fabric, ledger: &Ledger) {
    let (mut client, server, region) = mapped(fabric, SIZE);
    assert_eq!(ledger.pins(), (SIZE / PAGE) as i64);
    server.send(bytes(0, 50_000)).unwrap();
    drop(server);
    assert_eq!(ledger.pins(), 0);
    assert!([ENXIO, EPIPE].contains(&errno(iowrite(&client, b"late", 0, libc::MSG_NOSIGNAL))));
    let mut rest = Vec::new();
    assert_eq!(client.read_to_end(&mut rest).unwrap(), 50_000);
    assert!(is_zero(&region));
}

fn munmap_fork_and_exit(fabric: &Fabric, ledger: &Ledger) {
    // The pages outlive their addresses, and whatever comes there next is not the peer's.
    let (client, server, region) = mapped(fabric, SIZE);
    let place = region.part(0..SIZE);
    drop(region);
    let successor = Region::new(SIZE);
    put(&client, bytes(0, SIZE), 0);
    tell(&client, &server);
    assert!(is_zero(&successor));
    sdp_iomap::iounmap(&server, place).unwrap();

    // The parent keeps a mapping. A child writes its own bytes from the address of a source.
    let (target, source) = (Region::new(SIZE), Region::new(SIZE));
    target.map(&server, 0..SIZE, PROT_WRITE, 0).unwrap();
    source.map(&client, 0..SIZE, PROT_NONE, -1).unwrap();
    tell(&server, &client);
    sys::in_child(|| {
        source.put(0, bytes(7, SIZE));
        source.with(0..SIZE, |data| put(&client, data, 0));
        tell(&client, &server);
        assert!(is_zero(&target));
    });
    target.with(0..SIZE, |data| verify(7, data));

    // A mapping lasts as long as the socket, even if the process that made it does not.
    let shared = Region::shared(SIZE);
    sys::in_child(|| {
        assert_eq!(shared.map(&server, 0..SIZE, PROT_WRITE, -1).unwrap(), SIZE as i64)
    });
    tell(&server, &client);
    put(&client, bytes(9, SIZE), SIZE);
    tell(&client, &server);
    shared.with(0..SIZE, |data| verify(9, data));
    drop((client, server));
    assert_eq!(ledger.pins(), 0);

    // A process that exits with the last descriptor.
    let listener = fabric.far.listener();
    let mut client = fabric.near.connect(&listener.local_addr().unwrap()).unwrap();
    sys::in_child(|| {
        let server = listener.accept().unwrap().0;
        target.map(&server, 0..SIZE, PROT_WRITE, 0).unwrap();
        std::mem::forget(server);
    });
    assert_eq!((client.read(&mut [0]).unwrap(), ledger.pins()), (0, 0));
}

fn a_mapping_spans_windows(fabric: &Fabric, _: &Ledger) {
    const LENGTH: usize = 2 * MIB + 12_345;
    let ((client, server), region) = (fabric.pair(), Region::new(3 * MIB));
    let offset = region.map(&server, 77..77 + LENGTH, PROT_WRITE, -1).unwrap();
    tell(&server, &client);
    let data = pattern::bytes(3, LENGTH + 1);
    assert_eq!(errno(iowrite(&client, &data, offset, 0)), ENXIO);
    put(&client, &data[..LENGTH], offset as usize);
    tell(&client, &server);
    region.with(77..77 + LENGTH, |landed| pattern::check(3, 0, landed));
    assert!(region.with(76..78 + LENGTH, |landed| landed[0] == 0 && landed[LENGTH + 1] == 0));
    assert_eq!(fabric.far.count("post_send SDP_MID_MAP"), 3);
}

fn a_mapped_source_is_not_pinned_again(fabric: &Fabric, _: &Ledger) {
    let ((client, server, target), source) = (mapped(fabric, SIZE), Region::new(SIZE));
    source.map(&client, 0..SIZE, PROT_NONE, -1).unwrap();
    let registrations = fabric.near.count("registrations");
    for (round, range) in [0..SIZE, 5..20_000, SIZE - 9000..SIZE].into_iter().enumerate() {
        source.put(range.start, bytes(round, range.len()));
        source.with(range.clone(), |data| put(&client, data, 0));
        tell(&client, &server);
        target.with(0..range.len(), |data| verify(round, data));
    }
    assert_eq!(fabric.near.count("registrations"), registrations);
    assert_eq!(
        fabric.count("tx_iowrite_copied_bytes") + fabric.near.count("post_send SDP_MID_MAP"),
        0
    );
}

fn a_nonblocking_writer_copies(fabric: &Fabric, _: &Ledger) {
    let ((client, server, region), data) = (mapped(fabric, 2 * MIB), pattern::bytes(4, 2 * MIB));
    client.set_nonblocking(true).unwrap();
    let mut done = 0;
    while done < data.len() {
        match iowrite(&client, &data[done..], done as i64, 0) {
            Ok(count) => done += count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                wait_for(&client, PollFlags::POLLOUT).unwrap()
            }
            Err(error) => panic!("sdp_iowrite: {error}"),
        }
    }
    client.set_nonblocking(false).unwrap();
    tell(&client, &server);
    region.with(region.whole(), |landed| pattern::check(4, 0, landed));
    assert_eq!(fabric.count("tx_iowrite_copied_bytes"), data.len() as u64);
}

fn mappings_are_limited(fabric: &Fabric, _: &Ledger) {
    const MOST: usize = SDP_IOMAP_MAX as usize;
    let ((client, server), region) = (fabric.pair(), Region::new(8 * MOST + 8));
    let map = |index: usize| region.map(&server, 8 * index..8 * index + 8, PROT_WRITE, -1);
    let offsets: Vec<_> = (0..MOST).map(|index| map(index).unwrap()).collect();
    assert_eq!(errno(map(MOST)), ENOSPC);
    tell(&server, &client);
    for index in (0..MOST).step_by(33) {
        put(&client, bytes(index, 8), offsets[index] as usize);
    }
    tell(&client, &server);
    (0..MOST)
        .step_by(33)
        .for_each(|index| region.with(8 * index..8 * index + 8, |data| verify(index, data)));
    region.unmap(&server, 0..8).unwrap();
    map(MOST).unwrap();
}

fn mappings_are_locked_memory(fabric: &Fabric, ledger: &Ledger) {
    let (pair, region) = (fabric.pair(), Region::new(4 * MIB));
    setrlimit(Resource::RLIMIT_MEMLOCK, 3 * MIB as u64, 3 * MIB as u64).unwrap();
    let as_user = || {
        sys::become_user(4242);
        let map = |range| region.map(&pair.1, range, PROT_WRITE, -1);
        assert_eq!(errno(map(0..4 * MIB)), ENOMEM);
        map(0..2 * MIB).unwrap();
        assert_eq!(errno(map(2 * MIB..4 * MIB)), ENOMEM);
        region.unmap(&pair.1, 0..2 * MIB).unwrap();
        map(2 * MIB..4 * MIB).unwrap();
    };
    thread::scope(|scope| scope.spawn(as_user).join()).unwrap();
    assert_eq!(ledger.pins(), (2 * MIB / PAGE) as i64);
    ping(&pair);
}

fn bad_arguments(fabric: &Fabric, _: &Ledger) {
    let ((client, server, region), sealed) = (mapped(fabric, SIZE), Region::new(PAGE));
    sealed.forbid_writing();
    let done = |result: io::Result<i64>| result.map(drop);
    let write = |offset, flags| iowrite(&client, b"x", offset, flags).map(drop);
    let cases = [
        (done(region.map(&server, 0..0, PROT_WRITE, -1)), EINVAL),
        (done(region.map(&server, 0..8, libc::PROT_READ, -1)), EINVAL),
        (done(region.map(&server, 0..8, PROT_WRITE, -2)), EINVAL),
        (done(region.map(&server, 0..8, PROT_WRITE, i64::MAX - 6)), EINVAL),
        (done(region.map(&server, 0..8, PROT_WRITE, SIZE as i64 - 1)), EEXIST),
        (done(sealed.map(&server, 0..PAGE, PROT_WRITE, -1)), EFAULT),
        (done(region.map(&fabric.near.socket(), 0..8, PROT_WRITE, -1)), ENOTCONN),
        (region.unmap(&server, 0..SIZE - 1), EINVAL),
        (region.unmap(&client, 0..SIZE), EINVAL),
        (write(-1, 0), EINVAL),
        (write(0, libc::MSG_OOB), EINVAL),
    ];
    for (index, (result, expected)) in cases.into_iter().enumerate() {
        assert_eq!(errno(result), expected, "case {index}");
    }
    for length in [8, SIZE] {
        assert_eq!(errno(sys::iowrite_from_nowhere(&client, length)), EFAULT);
    }
    assert_eq!(iowrite(&client, b"", 0, 0).unwrap(), 0);
    sealed.map(&client, 0..PAGE, PROT_NONE, -1).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert_eq!(errno(write(0, libc::MSG_NOSIGNAL)), EPIPE);
    region.unmap(&server, 0..SIZE).unwrap();
}

fn needs_rdma(fabric: &Fabric, _: &Ledger) {
    let (_young, region) = (switch_after_bytes(MIB), Region::new(PAGE));
    for (client, server) in [Transport::Tcp, Transport::Auto].map(Transport::pair) {
        assert_eq!(errno(region.map(&server, 0..PAGE, PROT_WRITE, 0)), EOPNOTSUPP);
        assert_eq!(errno(iowrite(&client, b"x", 0, 0)), EOPNOTSUPP);
    }
    let _without_registration = parameter("sdp_fmr_pool_size", 0);
    assert_eq!(errno(region.map(&fabric.pair().1, 0..PAGE, PROT_WRITE, 0)), EOPNOTSUPP);
}

/// The example in C and the one in Rust, each as the other's client.
fn examples(fabric: &Fabric, _: &Ledger) {
    const PORT: u16 = 7471;
    for (server, client) in [("placement-c", "placement-rust"), ("placement-rust", "placement-c")] {
        let address = format!("{} {PORT}", Side::B.ipv4());
        let mut server = Background::spawn(
            command(Side::B, &format!("{server} {address}")).stdout(Stdio::piped()),
        );
        eventually("the example to listen", || Side::B.listens("sdp", PORT));
        run(Side::A, &format!("{client} {address} hello"));
        assert_eq!(io::read_to_string(server.stdout.take().unwrap()).unwrap(), "hello\n");
        assert!(server.wait().unwrap().success());
    }
    assert_eq!(fabric.near.count("tx_iowrite_bytes"), 10);
}
