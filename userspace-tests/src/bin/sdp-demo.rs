//! `make demo`: loads the module, sends a file from `a` to `b` in both ways, and runs qperf
//! and Redis.
//!
//! It fails unless the copies are exact and the module's counters bear out each path.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::Value;

use sdp_tests::abi::SDP_ZCOPY_THRESH;
use sdp_tests::fixture::launch::{await_listener, command, sockets};
use sdp_tests::fixture::qperf::Qperf;
use sdp_tests::fixture::{eventually_within, module, output, pattern, set_int_option};
use sdp_tests::fixture::{Background, Side, Stats, Transport};

const MIB: usize = 1 << 20;
const FILE_SIZE: usize = 64 * MIB;
const ORIGINAL: &str = "/tmp/original";
/// The least share of the second run that must go uncopied.
const UNCOPIED_GOAL: f64 = 0.95;

/// Prints a command as if typed.
fn typed(command: &mut Command) -> &mut Command {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    println!("$ {}", words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "));
    command
}

/// Prints a command and then its output, which it also returns.
fn show(command: &mut Command) -> String {
    let said = output(typed(command));
    print!("{said}");
    said
}

/// Sends the file over a new connection into the file `copy`, and says how long the sending took.
fn send_file(copy: &str, zero_copy: bool) -> Duration {
    let (mut sender, mut receiver) = Transport::Sdp.pair();
    if !zero_copy {
        // Each end chooses for its own memory.
        for end in [&sender, &receiver] {
            set_int_option(end, libc::IPPROTO_TCP, SDP_ZCOPY_THRESH, 0).expect("SDP_ZCOPY_THRESH");
        }
    }
    let contents = fs::read(ORIGINAL).expect(ORIGINAL);
    // Not zeros, so that the pages exist before the clock starts.
    let mut received = vec![1; FILE_SIZE];

    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| {
            sender.write_all(&contents).expect("send");
            sender.shutdown(Shutdown::Write).expect("shutdown");
        });
        receiver.read_exact(&mut received).expect("recv");
    });
    let elapsed = start.elapsed();
    assert_eq!(receiver.read(&mut [0]).expect("recv"), 0, "more came than was sent");
    fs::write(copy, received).expect(copy);
    elapsed
}

fn print_paths(heading: &str, stats: &Stats, direction: &str) {
    let paths = [("bcopy", "copied"), ("zcopy", "zero-copy"), ("staged", "through kernel pages")]
        .map(|(path, name)| (stats[format!("{direction}_{path}_bytes").as_str()], name));
    let parts = paths.map(|(bytes, name)| format!("{bytes:>8} {name}"));
    println!("  {heading:<21}{}", parts.join(", "));
    assert_eq!(paths.iter().map(|path| path.0).sum::<u64>(), FILE_SIZE as u64, "the paths' sum");
}

/// One run. Returns the share of the bytes that neither end of the module copied.
fn run(copy: &str, zero_copy: bool) -> f64 {
    Side::BOTH.into_iter().for_each(Side::clear_stats);
    let seconds = send_file(copy, zero_copy).as_secs_f64();
    let [a, b] = Side::BOTH.map(Side::stats);
    assert_eq!([a["tx_bytes"], b["rx_bytes"]], [FILE_SIZE as u64; 2], "SDP carried other bytes");

    let mebibytes = (FILE_SIZE / MIB) as f64;
    let uncopied = a["tx_zcopy_bytes"].min(b["rx_zcopy_bytes"]) as f64 / FILE_SIZE as f64;
    println!("  {mebibytes} MiB in {seconds:.2} s: {:.1} MiB/s", mebibytes / seconds);
    print_paths("bytes sent by a:", &a, "tx");
    print_paths("bytes received by b:", &b, "rx");
    if !zero_copy {
        let buffered = [a["tx_bcopy_bytes"], b["rx_bcopy_bytes"]];
        assert_eq!(buffered, [FILE_SIZE as u64; 2], "zero copy was turned off");
    }
    println!("  never copied by the module: {:.1}%", 100.0 * uncopied);
    uncopied
}

/// One connection of `redis-cli` counts, while the server's RDMA device is deleted and added again.
fn redis() {
    const PORT: u16 = 6379;
    let mut server = command(Side::B, "sdp run redis-server --protected-mode no --dir /tmp");
    let _server = Background::spawn(typed(&mut server).stdout(Stdio::null()));
    await_listener(Side::B, PORT);
    let mut client = command(Side::A, &format!("sdp run redis-cli -h {}", Side::B.ipv4()));
    let mut client =
        Background::spawn(typed(&mut client).stdin(Stdio::piped()).stdout(Stdio::piped()));
    let mut replies = BufReader::new(client.stdout.take().expect("a pipe")).lines();
    let mut count = 0;
    let mut count_until = |transport: &str| {
        eventually_within(Duration::from_secs(60), transport, || {
            for _ in 0..100 {
                writeln!(client.stdin.as_ref().expect("a pipe"), "INCR visits").expect("redis-cli");
                count += 1;
                assert_eq!(replies.next().expect("a reply").expect("redis-cli"), count.to_string());
            }
            let is_there =
                |socket: &Value| socket["transport"] == transport && socket["state"] != "LISTEN";
            Side::BOTH.iter().all(|&side| sockets(side).iter().any(is_there))
        });
        println!("> INCR visits, and so on\n{count}");
        show(&mut command(Side::A, "sdp sockets"));
    };

    let (before, device) = (Side::A.stats(), Side::B.device());
    count_until("upgraded");
    show(&mut command(Side::B, &format!("rdma link delete {device}")));
    count_until("tcp");
    let add = format!("rdma link add {device} type rxe netdev {}", Side::B.link());
    show(&mut command(Side::B, &add));
    count_until("upgraded");
    let since = Side::A.stats().since(&before);
    assert!(since["upgrades"] >= 2 && since["returns"] >= 1 && since["rx_bytes"] > 0, "{since:?}");
    println!("One connection went by RDMA, by TCP and by RDMA again, and no request failed.");
}

fn main() {
    println!("== The kernel, its software RDMA devices in namespaces a and b, and the module");
    show(Command::new("uname").arg("-sr"));
    show(Command::new("rdma").arg("link"));
    let directory = module::path().parent().expect("the path is absolute").to_owned();
    show(Command::new("insmod").arg("sdp.ko").current_dir(directory));
    fs::write(ORIGINAL, pattern::bytes(27, FILE_SIZE)).expect(ORIGINAL);

    println!("\n== A file from a to b over socket(AF_INET_SDP, SOCK_STREAM, 0), buffered");
    run("/tmp/buffered", false);
    println!("\n== The same, zero-copy: RDMA moves it from a's memory straight into b's");
    let uncopied = run("/tmp/zero-copy", true);

    println!("\n== Checksums");
    let files = [ORIGINAL, "/tmp/buffered", "/tmp/zero-copy"];
    let sums = show(Command::new("b2sum").args(["-l", "256"]).args(files));
    let sums: Vec<_> = sums.lines().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(sums, [sums[0]; 3], "the copies differ");
    println!("All three are equal.");
    files.into_iter().for_each(|file| fs::remove_file(file).expect(file));
    assert!(uncopied >= UNCOPIED_GOAL, "too much of the second run was copied");

    println!("\n== Debian's qperf, unmodified");
    show(Qperf::start().client().args(["sdp_lat", "sdp_bw"]));

    println!(
        "\n== Debian's Redis, unmodified: a busy TCP connection moves to RDMA, and survives it"
    );
    redis();
    println!("\nThe RDMA devices are software, so these rates say nothing about a real card.");
}
