//! Prints the figures of one work as a Markdown table.

use crate::work::{Transport, Work};
use crate::Clock;

/// The least, the median and the greatest.
fn summary(samples: &[f64]) -> [f64; 3] {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    [0, sorted.len() / 2, sorted.len() - 1].map(|index| sorted[index])
}

/// `samples` has the figures of each contender in turn. A ratio below 1 is a win for SDP.
pub fn print(work: &Work, clock: Clock, samples: &[Vec<f64>]) {
    let (unit, divisor, digits) = match (clock, work.per_byte) {
        (Clock::Instructions, false) => ("Instructions", 1.0, 0),
        (Clock::Instructions, true) => ("Instructions", 1.0, 2),
        (Clock::Wall, false) => ("Microseconds", 1000.0, 1),
        (Clock::Wall, true) => ("Nanoseconds", 1.0, 1),
    };
    let figure = |cost: f64| format!("{:.digits$}", cost / divisor);
    let print_row = |cells: [&str; 4]| {
        let [program, transport, cost, ratio] = cells;
        println!("| {program:<7} | {transport:<17} | {cost:>26} | {ratio:>10} |");
    };

    println!("\n{}\n", work.title);
    print_row(["Program", "Transport", unit, "SDP / this"]);
    println!("|{:-<9}|{:-<19}|{:->28}|{:->12}|", "", "", ":", ":");
    let rows = || work.contenders.iter().zip(samples.iter().map(|samples| summary(samples)));
    for (contender, [least, median, greatest]) in rows() {
        let program = contender.program.name();
        let sdp =
            rows().find(|(c, _)| c.transport == Transport::Sdp && c.program.name() == program);
        let ratio = match sdp {
            Some((_, [_, sdp, _])) if contender.transport != Transport::Sdp => {
                format!("{:.2}", sdp / median)
            }
            _ => String::new(),
        };
        let mut cost = figure(median);
        if clock.rounds() > 1 {
            cost += &format!(" ({} to {})", figure(least), figure(greatest));
        }
        print_row([program, contender.transport.name(), &cost, &ratio]);
    }
}
