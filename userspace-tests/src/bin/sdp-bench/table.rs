//! Prints the figures of one work as a Markdown table.

use crate::work::Work;
use crate::Clock;

/// The least, the median and the greatest.
fn summary(samples: &[f64]) -> [f64; 3] {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    [0, sorted.len() / 2, sorted.len() - 1].map(|index| sorted[index])
}

/// `samples` has the figures of each contender in turn.
pub fn print(work: &Work, clock: Clock, samples: &[Vec<f64>]) {
    let (unit, divisor, digits) = match (clock, work.per_byte.is_some()) {
        (Clock::Instructions, false) => ("Instructions", 1.0, 0),
        (Clock::Instructions, true) => ("Instructions", 1.0, 2),
        (Clock::Wall, false) => ("Microseconds", 1000.0, 1),
        (Clock::Wall, true) => ("Nanoseconds", 1.0, 1),
    };
    let figure = |cost: f64| format!("{:.digits$}", cost / divisor);
    let print_row = |cells: [&str; 4]| {
        let [program, transport, cost, ratio] = cells;
        println!("| {program:<12} | {transport:<17} | {cost:>26} | {ratio:>10} |");
    };

    println!("\n{}\n", work.title);
    print_row(["Program", "Transport", unit, &format!("{} / this", work.yardstick.name())]);
    println!("|{:-<14}|{:-<19}|{:->28}|{:->12}|", "", "", ":", ":");
    let rows = || work.contenders.iter().zip(samples.iter().map(|samples| summary(samples)));
    for (contender, [least, median, greatest]) in rows() {
        let program = contender.program.name();
        // Under the same program, if it has been run so.
        let yardsticks = rows().filter(|(c, _)| c.transport == work.yardstick);
        let yardstick = yardsticks.max_by_key(|(c, _)| c.program.name() == program);
        let ratio = match yardstick {
            Some((_, [_, yardstick, _])) if contender.transport != work.yardstick => {
                format!("{:.2}", yardstick / median)
            }
            _ => String::new(),
        };
        let mut cost = figure(median);
        if clock.rounds() > 1 {
            cost += &format!(" ({} to {})", figure(least), figure(greatest));
        }
        print_row([&program, contender.transport.name(), &cost, &ratio]);
    }
}
