//! Cost against message size. Costs span decades, so beside each plot is one of their ratios.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::combinators::LogCoord;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::coord::Shift;
use plotters::prelude::*;

use super::table::grouped;
use crate::figures::{Figure, Figures};
use crate::rig::Clock;
use crate::transport::Transport;
use crate::works::{size_label, Shown};

/// The width and height of one panel.
const PANEL: (u32, u32) = (640, 420);

/// A transport's values, by the binary logarithm of the size.
type Line = (Transport, Vec<(f64, f64)>);

/// Okabe and Ito's palette, which the colour-blind can tell apart.
fn colour(transport: Transport) -> RGBColor {
    match transport {
        Transport::Native => RGBColor(0, 114, 178),
        Transport::Upgraded => RGBColor(86, 180, 233),
        Transport::Rsockets => RGBColor(213, 94, 0),
        Transport::RsocketsNoSpin => RGBColor(230, 159, 0),
        Transport::Smc => RGBColor(0, 158, 115),
        _ => BLACK,
    }
}

fn lines(figures: &Figures, value: impl Fn(&Figure) -> Option<f64>) -> Vec<Line> {
    let point = |figure: &Figure| Some(((figure.program.size()? as f64).log2(), value(figure)?));
    let line = |transport| {
        let own = figures.figures.iter().filter(|figure| figure.transport == transport);
        (transport, own.filter_map(point).filter(|&(_, value)| value > 0.0).collect())
    };
    figures.transports().into_iter().map(line).collect()
}

/// The axis for costs from `least` to `greatest`.
fn logarithmic(least: f64, greatest: f64) -> LogCoord<f64> {
    (least / 1.2..greatest * 1.2).log_scale().into()
}

/// The axis for ratios. They span less than a decade, where a logarithmic one may have one label.
fn linear(_least: f64, greatest: f64) -> Range<f64> {
    0.0..greatest * 1.05
}

/// Draws nothing if there are no points.
fn panel<Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>>(
    area: &DrawingArea<SVGBackend, Shift>,
    title: &str,
    unit: &str,
    axis: fn(f64, f64) -> Y,
    lines: &[Line],
) -> Result<()> {
    let points = || lines.iter().flat_map(|(_, points)| points);
    let Some(right) = points().map(|point| point.0).reduce(f64::max) else { return Ok(()) };
    let bottom = points().map(|point| point.1).fold(f64::MAX, f64::min);
    let top = points().map(|point| point.1).fold(0.0, f64::max);
    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 18))
        .margin(20)
        .x_label_area_size(35)
        .y_label_area_size(85)
        .build_cartesian_2d(0.0..right, axis(bottom, top))?;
    chart
        .configure_mesh()
        .x_labels(13)
        .max_light_lines(0)
        .x_label_formatter(&|power| size_label(power.exp2().round() as u64))
        .y_label_formatter(&|&value| grouped(value, 2))
        .x_desc("message size")
        .y_desc(unit)
        .draw()?;
    for (transport, points) in lines {
        let style = colour(*transport).stroke_width(2);
        chart
            .draw_series(LineSeries::new(points.iter().copied(), style).point_size(2))?
            .label(transport.title())
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
    }
    // Ratios leave no corner free, and the costs beside them have the same colours.
    if unit != "ratio" {
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE.mix(0.8)).draw()?;
    }
    Ok(())
}

/// The SVG, if a sweep of sizes was among the works.
pub fn draw(all: &[Figures], clock: Clock) -> Result<Option<String>> {
    let sweeps: Vec<_> = all.iter().filter(|figures| figures.work.shown == Shown::BySize).collect();
    if sweeps.is_empty() {
        return Ok(None);
    }
    let (mut svg, size) = (String::new(), (2 * PANEL.0, sweeps.len() as u32 * PANEL.1));
    {
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let (unit, nanoseconds, _) = clock.unit(Shown::BySize);
        for (figures, areas) in sweeps.iter().zip(page.split_evenly((sweeps.len(), 2)).chunks(2)) {
            let costs = lines(figures, |figure| Some(figure.spread().median / nanoseconds));
            panel(&areas[0], figures.work.title, unit, logarithmic, &costs)?;
            let ratios = lines(figures, |figure| {
                let rsockets = [Transport::Rsockets, Transport::RsocketsNoSpin];
                let best = figures.best(figure.program, &rsockets)?;
                Some(figure.spread().median / best.spread().median)
            });
            panel(&areas[1], "The same, over the best of rsockets", "ratio", linear, &ratios)?;
        }
        page.present()?;
    }
    Ok(Some(svg))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// A point beyond an axis is drawn at its end, on top of the others that are.
    #[test]
    fn the_axes_span_every_point() {
        let points = (0..25).map(f64::from).map(|power| (power, power.exp2())).collect();
        let mut svg = String::new();
        {
            let area = SVGBackend::with_string(&mut svg, PANEL).into_drawing_area();
            panel(&area, "", "instructions", logarithmic, &[(Transport::Native, points)]).unwrap();
        }
        for attribute in [" cx=\"", " cy=\""] {
            let places = svg.split(attribute).skip(1).map(|rest| rest.split('"').next());
            assert_eq!(places.collect::<BTreeSet<_>>().len(), 25, "{attribute}");
        }
    }
}
