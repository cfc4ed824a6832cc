//! nginx as a daemon: a root master, unprivileged workers, sendfile, and a reload under load.

use std::fs;
use std::process::Stdio;

use nix::sys::signal::{kill, Signal};
use nix::unistd::Pid;

use super::MIB;
use crate::fixture::launch::{command, run, scratch, write, Mode, Traffic};
use crate::fixture::{eventually, output, pattern, Background, Side};

const PORT: u16 = 8081;
const PAGE: u64 = 64 << 10;
const CLIENTS: u64 = 8;

/// The master has left our process group, so the harness would not end it.
struct Master(Pid);

impl Drop for Master {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGTERM);
    }
}

fn configure(generation: &str) -> String {
    let directory = scratch();
    let text = format!(
        "user www-data; worker_processes 2; pid {directory}/pid; error_log {directory}/errors warn;
         events {{}}
         http {{
             sendfile on; tcp_nopush on; access_log off;
             server {{
                 listen {PORT}; root {directory};
                 location /generation {{ return 200 {generation}; }}
             }}
         }}"
    );
    write("nginx.conf", text)
}

pub fn reload_under_load(mode: Mode) {
    let (directory, url) = (scratch(), format!("http://192.0.2.2:{PORT}"));
    write("page", pattern::bytes(1, PAGE as usize));
    let large = write("large", pattern::bytes(2, 2 * MIB as usize));
    let traffic = Traffic::afresh();
    output(&mut mode.run(Side::B, &format!("nginx -c {}", configure("first"))));
    let pid = || fs::read_to_string(format!("{directory}/pid")).ok()?.trim().parse().ok();
    eventually("the master", || pid().is_some());
    let master = Master(Pid::from_raw(pid().unwrap()));

    let line = format!("wrk --threads 1 --connections {CLIENTS} -d 150 --timeout 60 {url}/page");
    let mut wrk = Background::spawn(mode.run(Side::A, &line).stdout(Stdio::piped()));
    let carry_on = |upgrades| {
        eventually("wrk's connections to move", || traffic.of(Side::A)["upgrades"] >= upgrades);
        let from_here = Traffic::start();
        eventually("pages to come by RDMA", || from_here.of(Side::A)["rx_bytes"] >= 2 * MIB);
    };
    carry_on(CLIENTS);
    let workers = || run(Side::B, &format!("pgrep -d , -u www-data -P {}", master.0));
    eventually("both workers", || workers().split(',').count() == 2);
    let old_workers = workers();
    configure("second");
    kill(master.0, Signal::SIGHUP).unwrap();
    let mut survivors = command(Side::B, &format!("ps -p {old_workers}"));
    eventually("the old workers to leave", || !survivors.output().unwrap().status.success());
    carry_on(2 * CLIENTS);

    kill(Pid::from_raw(wrk.id() as i32), Signal::SIGINT).unwrap();
    let report = std::io::read_to_string(wrk.stdout.take().unwrap()).unwrap();
    print!("{report}");
    let after =
        |mark: &str| report.split(mark).nth(1).and_then(|rest| rest.split([',', '\n']).next());
    let errors = |kind| after(kind).map_or(0, |count| count.trim().parse::<u64>().unwrap());
    // As over TCP, each leaving worker may close a kept-alive connection under its next request.
    assert!(errors(" read ") + errors(" write ") <= 2 * CLIENTS);
    assert!(errors(" connect ") + errors(" timeout ") == 0 && !report.contains("Non-2xx"));
    let requests = report.lines().find_map(|line| line.trim().split_once(" requests in"));
    let requests: u64 = requests.unwrap().0.parse().unwrap();

    let fetch = format!("curl -sSf -o {large}.copy {url}/large {url}/generation");
    assert_eq!(output(&mut mode.run(Side::A, &fetch)), "second");
    assert!(fs::read(format!("{large}.copy")).unwrap() == fs::read(&large).unwrap());
    assert_eq!(fs::read_to_string(format!("{directory}/errors")).unwrap(), "");
    let bytes = if mode == Mode::Strict { requests * PAGE } else { 4 * MIB };
    traffic.assert_rdma(mode, 2 * CLIENTS, Side::A, bytes);
    drop(master);
    eventually("nginx to stop", || !Side::B.listens("tcp", PORT));
}
