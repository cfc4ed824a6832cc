//! The results: Markdown tables on standard output, and files of JSON and SVG.

mod json;
mod plot;
mod table;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::figures::{Figure, Figures, Spread};
use crate::rig::{Clock, Rig};
use crate::target::Target;
use crate::transport::Transport;
use crate::works::Shown;
use table::{grouped, Table};

/// The counters that matter on a card, under their headings.
const COUNTS: [(&str, &str); 9] = [
    ("Doorbells", "doorbells"),
    ("Completions", "completions"),
    ("Interrupts armed", "cq_arms"),
    ("Interrupts", "interrupts"),
    ("Wake-ups", "wakeups"),
    ("Allocations", "allocations"),
    ("Mappings", "dma_mappings"),
    ("Pins", "zcopy_pins"),
    ("Registrations", "registrations"),
];
/// The bytes that one end or the other copied.
const COPIED: [&str; 4] =
    ["tx_bcopy_bytes", "tx_staged_bytes", "rx_bcopy_bytes", "rx_staged_bytes"];

impl Clock {
    fn key(self) -> &'static str {
        match self {
            Self::Instructions => "instructions",
            Self::Wall => "wall",
        }
    }

    /// The unit of a cost, how many nanoseconds it has, and the digits to give after the point.
    fn unit(self, shown: Shown) -> (&'static str, f64, usize) {
        match (self, shown) {
            (_, Shown::Duration) => ("milliseconds", 1e6, 1),
            (_, Shown::Bytes) => ("bytes", 1.0, 0),
            (Self::Instructions, Shown::PerByte) => ("instructions", 1.0, 3),
            (Self::Instructions, _) => ("instructions", 1.0, 0),
            (Self::Wall, Shown::PerByte) => ("nanoseconds", 1.0, 3),
            (Self::Wall, _) => ("microseconds", 1000.0, 2),
        }
    }
}

pub fn print_heading(rig: &Rig, rounds: usize) {
    match rig.clock {
        Clock::Instructions => println!("\n# Guest instructions\n"),
        Clock::Wall => {
            println!("\n# Wall time: the median of {rounds} rounds, and its 90% interval\n")
        }
    }
    println!("Client: {}. Server: {}.", rig.descriptions[0], rig.descriptions[1]);
}

fn show(spread: Spread, number: impl Fn(f64) -> String) -> String {
    let [least, median, greatest] = [spread.least, spread.median, spread.greatest].map(number);
    if least == greatest {
        return median;
    }
    format!("{median} ({least} to {greatest})")
}

pub fn print_work(figures: &Figures, clock: Clock) {
    let work = &figures.work;
    if work.shown == Shown::Counts {
        println!("\n## {}: {}\n\n{}", work.name, work.title, counts(figures));
    } else {
        let unit = clock.unit(work.shown).0;
        println!("\n## {}: {}, in {unit}\n\n{}", work.name, work.title, costs(figures, clock));
    }
    figures.failures.iter().for_each(|failure| println!("FAILED: {failure}"));
}

fn costs(figures: &Figures, clock: Clock) -> Table {
    let (work, transports) = (&figures.work, figures.transports());
    let (_, unit, digits) = clock.unit(work.shown);
    let mut table = Table::new(&[""], transports.iter().map(|transport| transport.title()));
    for case in &work.cases {
        let bytes = case.program.size().filter(|_| work.shown == Shown::PerByte).unwrap_or(1);
        let number = |cost| grouped(cost / unit / bytes as f64, digits);
        let cell = |&transport| Some(show(figures.get(case.program, transport)?.spread(), number));
        table.add([&*case.label], transports.iter().map(|t| cell(t).unwrap_or_default()));
    }
    table
}

/// The median of the rounds, of the sum of some counters for each message.
fn per_message(figure: &Figure, labels: &[&str]) -> f64 {
    let rounds = figure.samples.iter().filter_map(|sample| {
        let counters = sample.counters.as_ref()?;
        Some(labels.iter().map(|l| counters.get(l)).sum::<u64>() as f64 / sample.messages as f64)
    });
    Spread::of(rounds).map_or(f64::NAN, |spread| spread.median)
}

fn counts(figures: &Figures) -> Table {
    let headings = COUNTS.map(|(heading, _)| heading).into_iter().chain(["Copies of each byte"]);
    let mut table = Table::new(&["", "Socket"], headings);
    for case in &figures.work.cases {
        for figure in figures.figures.iter().filter(|figure| figure.program == case.program) {
            let copies = per_message(figure, &COPIED) / case.program.size().unwrap_or(1) as f64;
            let counts = COUNTS.map(|(_, label)| per_message(figure, &[label]));
            let cells = counts.into_iter().chain([copies]).map(|count| grouped(count, 3));
            table.add([&*case.label, figure.transport.title()], cells);
        }
    }
    table
}

fn verdict(figures: &Figures, target: &Target, transport: Transport) -> String {
    let Some(verdict) = target.judge(figures, transport) else { return "not measured".into() };
    let ratio = show(verdict.ratio, |ratio| format!("{ratio:.3}"));
    let worst = figures.work.cases.iter().find(|case| case.program == verdict.worst);
    let place = worst.filter(|_| target.pairs.len() > 1).map(|case| format!("{}: ", case.label));
    let word = if verdict.holds { "holds" } else { "MISSED" };
    format!("{}{ratio} {word}", place.unwrap_or_default())
}

pub fn print_targets(all: &[Figures], clock: Clock) {
    if all.iter().all(|figures| figures.work.targets.is_empty()) {
        return;
    }
    let mut table = Table::new(&["Work", "Target"], ["Native", "Upgraded or auto"]);
    for figures in all {
        for target in &figures.work.targets {
            let cell = |is_native| {
                let ours = target.ours.iter().find(|&&t| (t == Transport::Native) == is_native);
                ours.map(|&transport| verdict(figures, target, transport)).unwrap_or_default()
            };
            table.add([figures.work.name, &target.to_string()], [true, false].map(cell));
        }
    }
    let by = if clock == Clock::Wall { "wall time" } else { "instructions" };
    println!("\n## Targets: SDP's cost over the other's in the worst case, by {by}\n\n{table}");
}

pub fn write_files(folder: &Path, all: &[Figures], rig: &Rig) -> Result<()> {
    let write = |extension, text: String| {
        let path = folder.join(rig.clock.key()).with_extension(extension);
        let outcome = fs::create_dir_all(folder).and_then(|()| fs::write(&path, text));
        outcome.with_context(|| format!("writing {}", path.display()))
    };
    write("json", format!("{:#}\n", json::describe(all, rig)))?;
    plot::draw(all, rig.clock)?.map_or(Ok(()), |svg| write("svg", svg))
}
