//! Connections and listeners that come and go while others use them.

use super::Suite;
use crate::fixture::Transport;
use crate::harness::Test;
use crate::testbed::fabric::{self, Fabric};
use crate::testbed::flow::{self, bytes};
use crate::testbed::ledger::Ledger;
use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

const PORT: u16 = 5002;
const CLIENTS: usize = 3;
/// In place of an error's number.
const END_OF_FILE: i32 = 0;

pub fn register(suite: &mut Suite) {
    suite.add("churn::status_files", || status_files(30));
    suite.add_long("churn::status_files_long", || status_files(1500)).map(Test::stock_only);
    suite.add("churn::listener", || listener(15));
    suite.add_long("churn::listener_long", || listener(1000)).map(Test::stock_only);
    suite.add_long("churn::crossing_closes", || crossing_closes(400)).map(Test::siw_only);
}

fn status_files(connections: usize) {
    let fabric = Fabric::standing();
    let ledger = Ledger::open(fabric.hosts());
    let mut rows = 0;
    thread::scope(|scope| {
        let churn = |linger| {
            for _ in 0..connections / 2 {
                let pair = fabric.pair();
                flow::ping(&pair);
                pair.0.set_linger(linger).unwrap();
            }
        };
        let workers = [None, Some(Duration::ZERO)].map(|linger| scope.spawn(move || churn(linger)));
        while !workers.iter().all(|worker| worker.is_finished()) {
            for host in fabric.hosts() {
                let table = host.proc_net("sdp");
                assert!(table.lines().all(|line| line.len() == 149), "{table}");
                rows += host.proc_net("sdp_sockets").lines().count() - 1;
                assert!(host.count("connections") <= connections as u64 * 2);
                host.clear_counters();
            }
            for parameter in fs::read_dir("/sys/module/sdp/parameters").unwrap() {
                fs::read(parameter.unwrap().path()).unwrap();
            }
        }
    });
    assert!(rows > 0, "no socket was ever listed");
    ledger.settle();
}

/// The reader closes at about the moment when the writer's disconnect arrives. That is no reset,
/// though soft-iWARP then refuses about one DisConn in a hundred.
fn crossing_closes(rounds: usize) {
    let fabric = Fabric::standing();
    let ledger = Ledger::open(fabric.hosts());
    for _ in 0..rounds {
        let (mut writer, mut reader) = fabric.pair();
        writer.write_all(bytes(0, 100)).unwrap();
        writer.shutdown(Shutdown::Write).unwrap();
        assert_eq!(reader.read_to_end(&mut Vec::new()).unwrap(), 100);
        drop(writer);
        thread::sleep(Duration::from_micros(fastrand::u64(..6000)));
        drop(reader);
    }
    ledger.settle();
    assert_eq!(fabric.count("resets"), 0);
}

/// Every client is served, refused or reset. None is left waiting.
fn listener(rounds: usize) {
    let fabric = Fabric::standing();
    let ledger = Ledger::open(fabric.hosts());
    let round = AtomicUsize::new(0);
    let attempt = || -> io::Result<()> {
        let mut client = fabric.near.connect(&fabric.far.port(PORT))?;
        client.read_exact(&mut [0; 10])
    };
    let client = || {
        let mut errors = Vec::new();
        while round.load(Relaxed) < rounds {
            errors.push(attempt().err().map(|error| error.raw_os_error().unwrap_or(END_OF_FILE)));
        }
        errors
    };
    let mut outcomes = BTreeMap::<_, usize>::new();
    thread::scope(|scope| {
        let clients = [(); CLIENTS].map(|()| scope.spawn(client));
        for number in 0..rounds {
            let listener = fabric.far.socket();
            listener.set_reuse_address(true).unwrap();
            listener.bind(&fabric.far.port(PORT)).unwrap();
            fabric.far.run(|| listener.listen(2)).unwrap();
            for _ in 0..number % 3 {
                listener.accept().unwrap().0.write_all(bytes(0, 10)).unwrap();
            }
            // Closes at different moments of the other clients' handshakes.
            thread::sleep(Duration::from_millis(number as u64 % 5 * 3));
            drop(listener);
            round.fetch_add(1, Relaxed);
        }
        for outcome in clients.into_iter().flat_map(|client| client.join().unwrap()) {
            *outcomes.entry(outcome).or_default() += 1;
        }
    });
    println!("{outcomes:?}");
    assert_eq!(outcomes.remove(&None), Some((0..rounds).map(|number| number % 3).sum()));
    let mut endings = vec![libc::ECONNREFUSED, libc::ECONNRESET];
    if fabric::transport() != Transport::Sdp {
        // A child that TCP clones from a closing listener copies its `sk_shutdown`, and so sends
        // FIN before its reset. The count above shows that no client who was served ended so.
        endings.extend([END_OF_FILE, libc::EPIPE]);
    }
    assert!(outcomes.keys().flatten().all(|ending| endings.contains(ending)));
    ledger.settle();
}
