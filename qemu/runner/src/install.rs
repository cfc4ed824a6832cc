//! Installing on a clean Debian host: from the packages, and from a clone.
//!
//! Each test takes a copy of the server's tree. Whatever compiles or downloads is done in that copy
//! from here, since a guest is slow and has no network. It is then booted, and `sdp-installed` does
//! the rest.

use std::fs;
use std::process::Command;

use crate::guests::passes;
use crate::report::{ensure, Report, Verdict};
use crate::shell::{command, fails_saying, output};
use crate::trees::{guest, in_workshop, release, within};
use crate::{Job, Plan};

const TESTER: &str = "/out/target/guest/sdp-installed";
const GO_SERVER: &str = "/out/go-http";

pub fn jobs<'a>(plan: &'a Plan, report: &'a Report) -> Vec<Job<'a>> {
    let mut jobs: Vec<Job> = Vec::new();
    let mut add = |name: &'static str, test: fn(&Report) -> Verdict| {
        if plan.wants_long(name, report) {
            jobs.push(Box::new(move || report.test(name, || test(report))));
        }
    };
    add("install::packages", packages);
    add("install::clone", clone);
    jobs
}

/// A copy of the clean server. One whose test fails is kept, to be looked into.
struct Host {
    name: &'static str,
    tree: String,
    release: String,
}

impl Host {
    fn new(name: &'static str) -> Result<Self, String> {
        let tree = format!("/out/{name}/host");
        output(&mut command(["rm", "-rf", &tree]))?;
        output(&mut command(["mkdir", "-p", &tree]))?;
        output(&mut command(["cp", "-a", "--reflink=auto", "/trees/server/.", &tree]))?;
        let host = Self { name, release: release(&tree)?, tree };
        host.run("apt-get update")?;
        Ok(host)
    }

    /// A command line, in `/root`. Of ours it sees only the crates that have been downloaded.
    fn shell(&self, line: &str) -> Command {
        let mut shell = within(&self.tree, &["/cargo:/cargo"]);
        shell.args(["env", "--chdir=/root", "--unset=CARGO_TARGET_DIR"]);
        shell.args(["DEBIAN_FRONTEND=noninteractive", "sh", "-ec", line]);
        shell
    }

    fn run(&self, line: &str) -> Result<String, String> {
        output(&mut self.shell(line))
    }

    /// Records which files there are, for the guest to compare with what it has at its end.
    fn take_inventory(&self) -> Verdict {
        let list = output(&mut command([TESTER, "inventory", &self.tree]))?;
        fs::write(format!("{}/root/inventory", self.tree), list).map_err(|error| error.to_string())
    }

    /// Has `sdp-installed` run a part of its tests. What they write is gone afterwards.
    fn boot(&self, part: &str, report: &Report) -> Verdict {
        let mut guest = guest(self.name, &self.tree, &[TESTER.into(), GO_SERVER.into()])?;
        passes(guest.args(["--", "sdp-installed", part]), part, report)
    }

    fn delete(self) -> Verdict {
        output(&mut command(["rm", "-rf", &self.tree])).map(drop)
    }
}

fn packages(report: &Report) -> Verdict {
    output(&mut in_workshop(&command(["packaging/build-debs", "/out/deb"])))?;
    println!("[packages] built, and lintian has no remark");
    let host = Host::new("packages")?;
    output(&mut command(["sh", "-c", &format!("cp /out/deb/*.deb {}/root", host.tree)]))?;

    host.run("mv /usr/src/linux-source-* .")?;
    fails_saying(&mut host.shell("apt-get install -y pkgconf ./sdp-dkms_*.deb"), "make.log")?;
    let log = host.run("cat /var/lib/dkms/sdp/*/build/make.log")?;
    ensure(log.contains("Install it: apt install linux-source-"), log)?;
    println!("[packages] without the kernel's source, DKMS says which to install");
    host.run("dpkg --purge sdp-dkms; dpkg --configure --pending; mv linux-source-* /usr/src")?;

    host.take_inventory()?;
    host.run("apt-get install -y ./sdp-dkms_*.deb")?;
    let signer = host.run(&format!("modinfo -k {} -F signer sdp", host.release))?;
    ensure(signer.contains("DKMS"), "DKMS has not signed the module")?;
    println!("[packages] DKMS has built and signed the module");
    host.boot(host.name, report)?;
    enable_and_reboot(&host, report)?;
    host.delete()
}

/// A guest keeps no file, so the one that the first boot has written is carried over to the second.
fn enable_and_reboot(host: &Host, report: &Report) -> Verdict {
    host.run(
        r#"dpkg --install libsdp1_*.deb sdp-tools_*.deb
        printf 'bind *\nprotected-mode no\n' >>/etc/redis/redis.conf
        cd /etc/postgresql/*/main; echo "listen_addresses = '*'" >>postgresql.conf
        echo 'host postgres postgres 192.0.2.1/32 trust' >>pg_hba.conf"#,
    )?;
    let enable = ["--", "sh", "-ec", "sdp enable --permanent >&2; cat /etc/sdp.conf"];
    let choices = output(guest(host.name, &host.tree, &[TESTER.into()])?.args(enable))?;
    fs::write(format!("{}/etc/sdp.conf", host.tree), choices).map_err(|error| error.to_string())?;
    host.boot("rebooted", report)
}

fn clone(report: &Report) -> Verdict {
    let host = Host::new("clone")?;
    let manual = fs::read_to_string("Documentation/installing.md").map_err(|e| e.to_string())?;
    let line = |part: &str| {
        let found = manual.lines().find(|line| line.contains(part));
        found.ok_or(format!("the manual has no line with: {part}"))
    };
    host.run(&line("apt install git")?.replace("sudo apt install", "apt-get install -y pkgconf"))?;

    // The checkout may have changes, or be no repository at all.
    let copy =
        "mkdir $0; tar -c --exclude=./.git --exclude=./build --exclude=target . | tar -xoC $0";
    output(&mut command(["sh", "-ec", copy, &format!("{}/root/origin", host.tree)]))?;
    host.run(
        "cd origin; git init -q; git add .
        git -c user.name=sdp -c user.email=sdp@example.org commit -qm 'The checkout'",
    )?;

    host.take_inventory()?;
    host.run("git clone file:///root/origin sdp")?;
    host.run(
        "cargo install --locked --git file:///root/origin --target-dir sdp/target --root alone sdp",
    )?;
    let make = format!("make -C sdp KDIR=/lib/modules/{}/build", host.release);
    host.run(&make)?;
    let sign = line("/sign-file ")?.replace("$(uname -r)", &host.release);
    host.run(&format!("cd sdp; {}; {sign}", line("openssl req")?))?;
    let signer = host.run("modinfo -F signer sdp/build/sdp.ko")?;
    ensure(signer.trim() == "sdp", "the manual's commands have not signed the module")?;
    println!("[clone] built and signed");
    report.test("install::uses_a_distributions_metadata", || {
        let (made, headers) =
            (format!("sdp/build/linux-{}/build", host.release), "/usr/src/*-amd64");
        host.run(&format!(
            "headers=$(echo {headers}); mkdir $headers/rust
            cp {made}/rust/*.rmeta {made}/rust/*.so $headers/rust
            cp {made}/scripts/target.json $headers/scripts
            {make} modules BUILD=/tmp/build KSRC=/nowhere; test -s /tmp/build/sdp.ko
            rm -r $headers/rust $headers/scripts/target.json"
        ))
        .map(drop)
    });
    host.boot(host.name, report)?;
    host.delete()
}
