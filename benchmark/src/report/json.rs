//! Every sample and every verdict. A cost is in nanoseconds or instructions, for one message.

use serde_json::{json, Value};

use crate::figures::Figures;
use crate::rig::Rig;

pub fn describe(all: &[Figures], rig: &Rig) -> Value {
    json!({
        "clock": rig.clock.key(),
        "client": rig.descriptions[0],
        "server": rig.descriptions[1],
        "works": all.iter().map(work).collect::<Vec<_>>(),
    })
}

fn work(figures: &Figures) -> Value {
    let work = &figures.work;
    let label = |program| work.cases.iter().find(|case| case.program == program).map(|c| &c.label);
    let costs = figures.figures.iter().map(|figure| {
        json!({
            "case": label(figure.program),
            "program": figure.program.name(),
            "size": figure.program.size(),
            "transport": figure.transport.key(),
            "cost": figure.spread(),
            "samples": figure.samples,
        })
    });
    let targets = work.targets.iter().flat_map(|target| {
        target.ours.iter().map(move |&transport| {
            let verdict = target.judge(figures, transport);
            json!({
                "target": target.to_string(),
                "transport": transport.key(),
                "holds": verdict.as_ref().map(|verdict| verdict.holds),
                "ratio": verdict.as_ref().map(|verdict| verdict.ratio),
                "worst_case": verdict.and_then(|verdict| label(verdict.worst)),
            })
        })
    });
    json!({
        "name": work.name,
        "title": work.title,
        "figures": costs.collect::<Vec<_>>(),
        "targets": targets.collect::<Vec<_>>(),
        "failures": figures.failures,
    })
}
