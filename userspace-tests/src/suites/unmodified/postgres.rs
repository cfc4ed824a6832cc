//! PostgreSQL, which forks for each connection, under pgbench.

use std::fs;

use nix::sys::signal::{kill, Signal};
use nix::unistd::Pid;

use super::{serve, share};
use crate::fixture::launch::{run, scratch, write, Mode, Traffic};
use crate::fixture::{eventually, output, Side};

const AS_POSTGRES: &str = "setpriv --reuid postgres --regid postgres --clear-groups";
const CLIENTS: u64 = 4;
const TRANSACTIONS: u64 = 50;

/// Making a cluster takes long under emulation, so both modes share one.
pub fn pgbench() {
    let installed = fs::read_dir("/usr/lib/postgresql").unwrap().next().unwrap().unwrap();
    let (bin, data) = (format!("{}/bin", installed.path().display()), scratch() + "/data");
    run(Side::B, &format!("{AS_POSTGRES} {bin}/initdb --no-sync --no-locale --auth trust {data}"));
    let access = write("access", "host all all 192.0.2.1/32 trust");
    let settings = format!("-h 192.0.2.2 -k {data} -F -c hba_file={access} -c jit=off");

    for mode in Mode::BOTH {
        let client = |line: &str| {
            let mut client = mode.run(Side::A, &format!("{bin}/{line}"));
            client.envs([("PGHOST", "192.0.2.2"), ("PGUSER", "postgres")]);
            client
        };
        let mut server =
            serve(mode, &format!("{AS_POSTGRES} {bin}/postgres -D {data} {settings}"), 5432);
        eventually("PostgreSQL", || client("pg_isready").output().unwrap().status.success());

        if mode == Mode::Strict {
            // 100,000 rows, sent by COPY.
            let traffic = Traffic::start();
            output(&mut client("pgbench --initialize --init-steps dtgp"));
            traffic.assert_rdma(mode, 1, Side::B, 100_000 * "1\t1\t0\t\n".len() as u64);
        }
        let traffic = Traffic::start();
        let said = output(&mut client(&format!("pgbench -n -c {CLIENTS} -t {TRANSACTIONS}")));
        let total = CLIENTS * TRANSACTIONS;
        assert!(said.contains(&format!("actually processed: {total}/{total}")), "{said}");
        // Each transaction is seven statements, of over 300 bytes together.
        traffic.assert_rdma(mode, CLIENTS, Side::B, share(mode, total * 300));

        let balanced = "select (select sum(abalance) from pgbench_accounts) = sum(delta) \
                        from pgbench_history";
        assert_eq!(output(client("psql -At -c").arg(balanced)), "t\n");
        kill(Pid::from_raw(server.id() as i32), Signal::SIGINT).unwrap();
        assert!(server.wait().unwrap().success());
    }
}
