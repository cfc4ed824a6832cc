//! A PostgreSQL cluster of the benchmark's own, with the tables that `pgbench` reads.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{ensure, Context, Result};

use super::machine::Scratch;

pub const AS_POSTGRES: &str = "setpriv --reuid postgres --regid postgres --clear-groups";
/// Anyone may connect as this role, which can only read.
pub const POSTGRES_ROLE: &str = "reader";
const INSTALLED: &str = "/usr/lib/postgresql";

pub struct Cluster {
    /// The folder of the server's programs.
    pub bin: PathBuf,
    pub data: PathBuf,
    _folder: Scratch,
}

fn run(line: &str, input: Stdio) -> Result<()> {
    let words: Vec<_> = line.split_whitespace().collect();
    let output = Command::new(words[0]).args(&words[1..]).current_dir("/").stdin(input).output()?;
    ensure!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

impl Cluster {
    pub fn new() -> Result<Self> {
        let versions = fs::read_dir(INSTALLED).context(INSTALLED)?.flatten();
        let bin = versions.map(|version| version.path().join("bin")).max().context(INSTALLED)?;
        let folder = Scratch::new("sdp-bench-postgres")?;
        let (data, script) = (folder.path().join("data"), folder.path().join("tables.sql"));
        let (program, place) = (format!("{AS_POSTGRES} {}", bin.display()), data.display());
        fs::write(
            &script,
            format!(
                "create table pgbench_branches as select 1 bid
                 create table pgbench_accounts (aid int primary key, abalance int)
                 insert into pgbench_accounts select generate_series(1, 100000), 0
                 vacuum (freeze, analyze) pgbench_accounts
                 create role {POSTGRES_ROLE} login
                 revoke temporary on database postgres from public
                 grant select on pgbench_branches, pgbench_accounts to {POSTGRES_ROLE}\n"
            ),
        )?;
        run(&format!("chown postgres {}", folder.path().display()), Stdio::null())?;
        let settings = "-c autovacuum=off -c fsync=off -c log_min_messages=panic";
        run(&format!("{program}/initdb --no-sync --no-locale {settings} {place}"), Stdio::null())?;
        let single = format!("{program}/postgres --single -c exit_on_error=on -D {place} postgres");
        run(&single, fs::File::open(script)?.into())?;
        fs::write(data.join("pg_hba.conf"), format!("host postgres {POSTGRES_ROLE} all trust\n"))?;
        Ok(Self { bin, data, _folder: folder })
    }

    /// Whether the server with this process ID takes connections. It listens before it does.
    pub fn is_ready(&self, server: u32) -> bool {
        let status = fs::read_to_string(self.data.join("postmaster.pid")).unwrap_or_default();
        status.starts_with(&format!("{server}\n")) && status.trim_end().ends_with("\nready")
    }
}
