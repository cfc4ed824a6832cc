//! `sdp sockets`: `/proc/net/sdp_sockets`, joined with the processes that hold each socket.

mod holders;
pub mod table;

use anyhow::Result;
use serde_json::{json, Value};

use crate::arguments::SocketsOptions;
use crate::namespace;
use crate::report::{self, Record};

pub fn show(options: &SocketsOptions) -> Result<()> {
    report::show(&options.view, || {
        let mut sockets = read(options.all_namespaces, |socket| {
            let has_port = |port: u16| {
                let end = format!(":{port}");
                ["local", "remote"].iter().any(|name| report::text(socket, name).ends_with(&end))
            };
            options.port.is_none_or(has_port)
                && options.transport.iter().all(|it| report::text(socket, "transport") == *it)
        })?;
        sockets.retain(|socket| options.process.iter().all(|it| is_held_by(socket, it)));
        Ok(match options.view.json {
            true => serde_json::to_string(&sockets)?,
            false => table::tables(&sockets, options.wide, options.all_namespaces),
        })
    })
}

/// The sockets that are `wanted`, roughly from the oldest, each with its `namespace` and `processes`.
pub fn read(all_namespaces: bool, wanted: impl Fn(&Record) -> bool) -> Result<Vec<Record>> {
    let mut sockets = Vec::new();
    for (namespace, text) in namespace::read("sdp_sockets", all_namespaces)? {
        let mut found: Vec<_> = report::records(&text).filter(&wanted).collect();
        found.sort_by_key(inode);
        sockets.extend(found.into_iter().map(|mut socket| {
            socket.insert("namespace".into(), namespace.clone().into());
            socket
        }));
    }
    let holders = if sockets.is_empty() { Default::default() } else { holders::find() };
    for socket in &mut sockets {
        let processes = inode(socket).and_then(|inode| holders.get(&inode)).into_iter().flatten();
        let process = |(pid, name)| json!({ "pid": pid, "name": name });
        socket.insert("processes".into(), processes.map(process).collect());
    }
    Ok(sockets)
}

fn inode(socket: &Record) -> Option<u64> {
    socket.get("inode")?.as_u64()
}

fn processes(socket: &Record) -> &[Value] {
    socket.get("processes").and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

/// The kernel keeps only the first 15 bytes of a process's name.
fn is_held_by(socket: &Record, wanted: &str) -> bool {
    let (name, pid) = (wanted.get(..15).unwrap_or(wanted), wanted.parse::<u64>().ok());
    processes(socket).iter().any(|it| it["name"] == name || it["pid"].as_u64() == pid)
}
