//! Which processes hold each socket.

use std::collections::{BTreeMap, HashMap};
use std::fs;

/// For each socket's inode, the names of its processes by their ids.
pub type Holders = HashMap<u64, BTreeMap<u32, String>>;

/// Looks through the processes that we may look into. They come and go meanwhile.
pub fn find() -> Holders {
    let mut holders = Holders::new();
    for process in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Ok(pid) = process.file_name().to_string_lossy().parse() else { continue };
        let mut name = None;
        for descriptor in fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten() {
            let target = fs::read_link(descriptor.path()).unwrap_or_default();
            let inode = target.to_str().and_then(|t| t.strip_prefix("socket:[")?.strip_suffix(']'));
            let Some(Ok(inode)) = inode.map(str::parse) else { continue };
            let name = name.get_or_insert_with(|| {
                let comm = fs::read(process.path().join("comm")).unwrap_or_default();
                String::from_utf8_lossy(&comm).trim_end().replace(char::is_control, "?")
            });
            holders.entry(inode).or_default().insert(pid, name.clone());
        }
    }
    holders
}
