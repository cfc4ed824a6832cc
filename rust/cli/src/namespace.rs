//! The host's network namespaces, and reading the module's files in each.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{anyhow, Context, Result};
use nix::sched::{setns, CloneFlags};
use sdp_protocol::coverage::HOST_NAMESPACE;

use crate::installation;

const OWN: &str = "/proc/thread-self/ns/net";

/// The inode number of this command's namespace.
pub fn own() -> Result<u32> {
    Ok(fs::metadata(OWN).context(OWN)?.ino().try_into()?)
}

fn entries(directory: &str) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The inode number of the namespace that a path leads to.
fn inode(path: &Path) -> Option<u32> {
    let (found, own) = (fs::metadata(path).ok()?, fs::metadata(OWN).ok()?);
    (found.dev() == own.dev()).then(|| found.ino().try_into().ok())?
}

/// What namespaces are called.
pub struct Names(BTreeMap<u32, String>);

impl Names {
    pub fn read() -> Self {
        let mut paths: Vec<_> = entries("/run/netns").collect();
        paths.sort();
        let named = paths.into_iter().filter_map(|path| {
            let name = path.file_name()?.to_string_lossy().replace(char::is_control, "?");
            // No two may share a name, which is a label of their metrics.
            (name != "host" && name.parse::<u32>().is_err()).then_some((inode(&path)?, name))
        });
        Self(named.chain([(HOST_NAMESPACE, "host".into())]).collect())
    }

    /// `host` for the initial one, the name that `ip netns` has for it, or else its number.
    pub fn of(&self, inode: u32) -> String {
        self.0.get(&inode).cloned().unwrap_or_else(|| inode.to_string())
    }
}

/// One of the module's files in this namespace or in `all`, each with its namespace's name. Those
/// are the namespaces that have a name or a process.
pub fn read(file: &str, all: bool) -> Result<Vec<(String, String)>> {
    let names = Names::read();
    if !all {
        return Ok(vec![(names.of(own()?), installation::proc_net(file)?)]);
    }
    let paths = entries("/run/netns").chain(entries("/proc").map(|process| process.join("ns/net")));
    let mut texts = BTreeMap::new();
    let visit = || {
        for (path, inode) in paths.filter_map(|path| inode(&path).map(|inode| (path, inode))) {
            // A process may have ended meanwhile.
            let unread = (!texts.contains_key(&inode)).then(|| File::open(path).ok());
            let Some(namespace) = unread.flatten() else { continue };
            setns(namespace, CloneFlags::CLONE_NEWNET).map_err(|error| {
                anyhow!("cannot enter other namespaces, which takes root: {error}")
            })?;
            texts.insert(inode, installation::proc_net(file)?);
        }
        anyhow::Ok(())
    };
    // This thread stays where it is.
    thread::scope(|scope| scope.spawn(visit).join())
        .map_err(|_| anyhow!("a thread has failed"))??;
    Ok(texts.into_iter().map(|(inode, text)| (names.of(inode), text)).collect())
}
