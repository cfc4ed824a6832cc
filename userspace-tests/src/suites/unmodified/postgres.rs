//! PostgreSQL, which forks for each connection, under pgbench.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use nix::sys::signal::{kill, Signal};
use nix::unistd::Pid;

use super::{await_upgrades, finish, serve, share};
use crate::fixture::launch::{run, scratch, write, Mode, Traffic};
use crate::fixture::{eventually, output, Background, Side};

const AS_POSTGRES: &str = "setpriv --reuid postgres --regid postgres --clear-groups";
const CLIENTS: u64 = 4;
const TRANSACTIONS: u64 = 50;

/// Holds after any number of pgbench's transactions.
pub const BALANCED: &str =
    "select (select sum(abalance) from pgbench_accounts) = sum(delta) from pgbench_history";

/// Makes a cluster. Returns its server's command line, and what makes a client's command.
pub fn cluster() -> (String, impl Fn(Mode, &str) -> Command) {
    let installed = fs::read_dir("/usr/lib/postgresql").unwrap().next().unwrap().unwrap();
    let (bin, data) = (format!("{}/bin", installed.path().display()), scratch() + "/data");
    run(Side::B, &format!("{AS_POSTGRES} {bin}/initdb --no-sync --no-locale --auth trust {data}"));
    let access = write("access", "host all all 192.0.2.1/32 trust");
    let settings = format!("-h 192.0.2.2 -k {data} -F -c hba_file={access} -c jit=off");
    (format!("{AS_POSTGRES} {bin}/postgres -D {data} {settings}"), move |mode: Mode, line: &str| {
        let mut client = mode.run(Side::A, &format!("{bin}/{line}"));
        client.envs([("PGHOST", "192.0.2.2"), ("PGUSER", "postgres")]);
        client
    })
}

/// Making a cluster takes long under emulation, so both modes share one.
pub fn pgbench() {
    let (server_line, client) = cluster();
    for mode in Mode::BOTH {
        let client = |line: &str| client(mode, line);
        let mut server = serve(mode, &server_line, 5432);
        eventually("PostgreSQL", || client("pg_isready").output().unwrap().status.success());

        if mode == Mode::Strict {
            // 100,000 rows, sent by COPY.
            let traffic = Traffic::start();
            output(&mut client("pgbench --initialize --init-steps dtgp"));
            traffic.assert_rdma(mode, 1, Side::B, 100_000 * "1\t1\t0\t\n".len() as u64);
        }
        // A lock holds each client's first transaction until all are on RDMA.
        let mut locker = client("psql -qAt");
        let mut locker = Background::spawn(locker.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let lock = "begin; lock pgbench_history; select 'locked';";
        writeln!(locker.stdin.as_ref().unwrap(), "{lock}").unwrap();
        let answer = BufReader::new(locker.stdout.take().unwrap()).lines().next();
        assert_eq!(answer.unwrap().unwrap(), "locked");
        let traffic = Traffic::start();
        let mut pgbench = client(&format!("pgbench -n -c {CLIENTS} -t {TRANSACTIONS}"));
        let pgbench = Background::spawn(pgbench.stdout(Stdio::piped()));
        await_upgrades(&pgbench, CLIENTS);
        assert!(locker.wait().unwrap().success());
        let said = finish(pgbench);
        let total = CLIENTS * TRANSACTIONS;
        assert!(said.contains(&format!("actually processed: {total}/{total}")), "{said}");
        // Each transaction is seven statements, of over 300 bytes together.
        traffic.assert_rdma(mode, CLIENTS, Side::B, share(mode, total * 300));

        assert_eq!(output(client("psql -At -c").arg(BALANCED)), "t\n");
        kill(Pid::from_raw(server.id() as i32), Signal::SIGINT).unwrap();
        assert!(server.wait().unwrap().success());
    }
}
