//! What a report says of its machine: nothing that names it, or its network.

use std::fs;
use std::path::{Path, PathBuf};

use crate::installation;

fn directory(device: &str) -> PathBuf {
    Path::new("/sys/class/infiniband").join(device)
}

fn word(file: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().into()).filter(|word: &String| !word.is_empty())
}

pub fn is_iwarp(device: &str) -> bool {
    word(directory(device).join("node_type")).is_some_and(|kind| kind.contains("RNIC"))
}

pub fn describe(device: Option<&str>) -> Vec<(&'static str, String)> {
    let file = |name: &str| word(directory(device?).join(name));
    let driver =
        device.map(|device| match fs::read_link(directory(device).join("device/driver")) {
            Ok(path) => path.file_name().unwrap_or_default().to_string_lossy().into(),
            Err(_) => "software".to_owned(),
        });
    let card = file("device/vendor")
        .zip(file("device/device"))
        .map(|(maker, model)| format!("{maker}:{model}"));
    let facts = [
        ("version", Some(env!("CARGO_PKG_VERSION").into())),
        (
            "kernel",
            word("/proc/sys/kernel/osrelease").map(|it| format!("{it} {}", std::env::consts::ARCH)),
        ),
        ("driver", driver),
        ("card", card),
        ("firmware", file("fw_ver")),
        (
            "kind",
            file("node_type")
                .zip(file("ports/1/link_layer"))
                .map(|(node, link)| format!("{node}, {link}")),
        ),
        ("rate", file("ports/1/rate")),
        ("threshold", installation::parameter("sdp_zcopy_thresh")),
    ];
    facts.into_iter().filter_map(|(name, fact)| Some((name, fact?))).collect()
}
