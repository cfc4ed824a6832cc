//! `sdp status`: what is enabled, and how each device is doing.

use std::path::Path;

use anyhow::Result;
use sdp_protocol::coverage::{Choice, Verb};
use serde_json::{json, Value};

use crate::choices::{self, ChoiceFile};
use crate::devices::{self, Device};
use crate::fabric::{self, Port};
use crate::installation;
use crate::namespace::Names;
use crate::report::{self, View};

pub fn show(view: &View) -> Result<()> {
    report::show(view, || {
        let (choices, mut devices, ports) =
            (choices::current()?, devices::read()?, fabric::ports());
        let notes = notes(&choices, &devices);
        devices.retain(|device| device.name != devices::ALL);
        devices.sort_by(|a, b| a.name.cmp(&b.name));
        if view.json {
            let devices: Vec<_> = devices.iter().map(|it| device_json(it, &ports)).collect();
            return Ok(
                json!({ "choices": choices_json(&choices), "devices": devices, "notes": notes })
                    .to_string(),
            );
        }
        let notes = notes.iter().map(|note| format!("note: {note}"));
        let parts =
            [choices::table(&choices), device_table(&devices, &ports)].into_iter().chain(notes);
        Ok(parts.collect::<Vec<_>>().join("\n\n"))
    })
}

/// What would surprise somebody who went by the tables alone.
fn notes(choices: &[Choice], devices: &[Device]) -> Vec<String> {
    let refusals = devices.iter().filter_map(Device::explain_refusal);
    let mut notes: Vec<_> = refusals.map(|(cause, _)| cause).collect();
    if installation::parameter("upgrade").as_deref() == Some("0") {
        notes.push("no stream moves to RDMA, since the module's parameter `upgrade` is 0".into());
    }
    if devices.iter().any(|device| device.name == devices::ALL && device.is_drained) {
        notes.push("devices that are added will be drained too, until `sdp resume`".into());
    }
    match ChoiceFile::read_or_empty(Path::new(choices::PATH)) {
        Ok(file) if file.choices().all(|choice| choices.contains(&choice)) => {}
        Ok(_) => notes.push(format!(
            "{} has choices that are not in force: see `sdp restore`",
            choices::PATH
        )),
        Err(_) => {
            notes.push(format!("{} cannot be used: see `sdp restore --dry-run`", choices::PATH))
        }
    }
    notes
}

fn state(device: &Device, ports: &[Port]) -> &'static str {
    let active = || ports.iter().filter(|port| port.device == device.name && port.active);
    match device {
        Device { is_present: false, .. } => "absent",
        Device { refusal: Some(_), .. } => "refused",
        Device { is_drained: true, users: 0, .. } => "drained",
        Device { is_drained: true, .. } => "draining",
        _ if active().next().is_none() => "down",
        _ if active().all(Port::is_broken) => "broken",
        _ => "active",
    }
}

fn device_table(devices: &[Device], ports: &[Port]) -> String {
    if devices.is_empty() {
        return "There is no RDMA device.".into();
    }
    let headings = ["DEVICE", "STATE", "QUEUE-PAIRS", "USES", "FAULTS", "LAST-FAULT"];
    let mut rows = vec![headings.map(String::from).to_vec()];
    rows.extend(devices.iter().map(|device| {
        let describe = |(cause, peer, age): &(String, String, u64)| {
            format!("{cause} with {peer}, {age} s ago")
        };
        let counts = [device.users, device.joins, device.faults].map(|count| count.to_string());
        let words = [device.name.clone(), state(device, ports).into()];
        [&words[..], &counts, &[device.last_fault.as_ref().map_or("-".into(), describe)]].concat()
    }));
    report::table(&rows, headings.len())
}

fn device_json(device: &Device, ports: &[Port]) -> Value {
    let fault = |(cause, peer, age): &(String, String, u64)| json!({ "cause": cause, "peer": peer, "seconds_ago": age });
    json!({
        "name": device.name, "state": state(device, ports), "queue_pairs": device.users, "uses": device.joins,
        "faults": device.faults, "last_fault": device.last_fault.as_ref().map(fault),
    })
}

fn choices_json(choices: &[Choice]) -> Value {
    let names = Names::read();
    let describe = |(choice, is_permanent): (&Choice, Option<bool>)| {
        json!({
            "for": choices::describe(&choice.scope, &names), "enabled": choice.verb == Verb::Enable,
            "ports": choice.ports.to_string(), "except_ports": choice.except_ports.to_string(), "permanent": is_permanent,
        })
    };
    choices.iter().zip(choices::permanence(choices)).map(describe).collect()
}
