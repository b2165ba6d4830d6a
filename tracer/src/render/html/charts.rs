//! Bar charts of failures, loss and delay over one time axis, so that a fault that comes and goes can be seen.

use std::time::Duration;

use jiff::Timestamp;
use maud::{Markup, html};

use super::tone;
use crate::render::status::Status;
use crate::render::timeline::{Interval, Timeline};
use crate::render::times::{NOTABLE_MS, duration};
use podpath_analysis::prose::{number, percent};

/// With data in fewer intervals, there is no course over time to show.
const MIN_INTERVALS: usize = 4;
/// The space for the scale, the width and height of the bars' area, and the space for a title above it.
const LEFT: f64 = 76.0;
const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 56.0;
const TITLE: f64 = 30.0;
/// One failure among thousands of flows must still show.
const MIN_BAR: f64 = 3.0;
const MAX_TICKS: usize = 6;

/// A piece of a stacked bar.
struct Part {
    class: &'static str,
    value: f64,
    label: String,
}

struct Chart {
    id: &'static str,
    title: &'static str,
    format: fn(f64) -> String,
    /// For each interval, from the bottom up.
    bars: Vec<Vec<Part>>,
}

pub fn section(timeline: &Timeline) -> Markup {
    if timeline.filled() < MIN_INTERVALS {
        return html! {};
    }
    let (starts, intervals): (Vec<_>, Vec<_>) = timeline.intervals().into_iter().unzip();
    let axis = Axis { starts, width_ms: timeline.width_ms() };
    let charts = charts(&intervals);
    let bottom = charts.len() as f64 * (TITLE + HEIGHT);
    let (width, height) = (LEFT + WIDTH + 12.0, bottom + 22.0);
    let titles = charts.iter().map(|chart| chart.title).collect::<Vec<_>>().join("; ");
    let interval = humantime::format_duration(Duration::from_millis(axis.width_ms.unsigned_abs()));
    html! {
        section #timeline {
            h2 { "Over time" }
            figure.scroll {
                svg role="img" aria-label=(titles) width=(width) height=(height) viewBox={ "0 0 " (width) " " (height) } {
                    (axis.draw(bottom))
                    @for (row, chart) in charts.iter().enumerate() {
                        (chart.draw(&axis, (row + 1) as f64 * (TITLE + HEIGHT)))
                    }
                }
                figcaption.faint {
                    "Each bar is " (interval) ", and times are UTC. Flows, from the bottom up: "
                    @for status in Status::ALL { span.key.(class(status)) { "■ " (status.name()) } " " }
                }
            }
        }
    }
}

/// Those that have something to show.
fn charts(intervals: &[Interval]) -> Vec<Chart> {
    let chart = |id, title, format, parts: fn(&Interval) -> Vec<Part>| Chart {
        id,
        title,
        format,
        bars: intervals.iter().map(parts).collect(),
    };
    let count: fn(f64) -> String = |count| number(count as u64);
    let mut charts = vec![
        chart("flows", "Flows, by their start", count, flow_parts),
        chart("loss", "Packets lost between nodes", percent, loss_parts),
        chart("retransmissions", "Retransmissions, by the start of their flow", count, |it| {
            let count = it.retransmissions;
            vec![Part { class: "unsure", value: count as f64, label: number(count) }]
        }),
        chart("round-trip", "Longest round trip", duration, |it| time_parts(it.max_round_trip_ms)),
        chart("server", "Longest wait for the server", duration, |it| {
            time_parts(it.max_server_ms.filter(|&ms| ms >= NOTABLE_MS))
        }),
    ];
    charts.retain(|chart| chart.peak() > 0.0);
    charts
}

/// Elsewhere a symbol tells an unknown flow from a degraded one. Here only the colour can.
fn class(status: Status) -> &'static str {
    if status == Status::Unknown { "grey" } else { tone(status) }
}

fn flow_parts(interval: &Interval) -> Vec<Part> {
    let part = |(&status, &count): (&Status, &u64)| Part {
        class: class(status),
        value: count as f64,
        label: format!("{} {}", number(count), status.name()),
    };
    interval.flows.iter().map(part).collect()
}

fn loss_parts(&Interval { sent, lost, .. }: &Interval) -> Vec<Part> {
    let label = format!("{} of {} packets", number(lost), number(sent));
    vec![Part { class: "bad", value: lost as f64 / sent.max(1) as f64, label }]
}

fn time_parts(time_ms: Option<f64>) -> Vec<Part> {
    time_ms.map(|value| Part { class: "time", value, label: duration(value) }).into_iter().collect()
}

impl Chart {
    fn peak(&self) -> f64 {
        self.bars.iter().map(|parts| parts.iter().map(|part| part.value).sum()).fold(0.0, f64::max)
    }

    fn draw(&self, axis: &Axis, baseline: f64) -> Markup {
        let (peak, top) = (self.peak(), baseline - HEIGHT);
        html! {
            g.chart data-chart=(self.id) {
                text.chart-title x=(LEFT) y=(top - 8.0) { (self.title) }
                text.scale x=(LEFT - 8.0) y=(top + 8.0) { ((self.format)(peak)) }
                text.scale x=(LEFT - 8.0) y=(baseline) { "0" }
                path.axis d={ "M" (LEFT) " " (top) "V" (baseline) "h" (WIDTH) } {}
                @for (index, parts) in self.bars.iter().enumerate() { (bar(parts, peak, axis, index, baseline)) }
            }
        }
    }
}

fn bar(parts: &[Part], peak: f64, axis: &Axis, index: usize, baseline: f64) -> Markup {
    let mut top = baseline;
    let stacked = parts.iter().filter(|part| part.value > 0.0).map(|part| {
        let height = (part.value / peak * HEIGHT).max(MIN_BAR);
        top -= height;
        (part, top, height)
    });
    let pixels = |length: f64| format!("{length:.1}");
    html! {
        @for (part, top, height) in stacked {
            rect.bar.(part.class) x=(pixels(axis.x(index) + 0.5)) y=(pixels(top)) width=(pixels(axis.step() - 1.0)) height=(pixels(height)) {
                title { (axis.label(index)) ": " (part.label) }
            }
        }
    }
}

struct Axis {
    starts: Vec<Timestamp>,
    width_ms: i64,
}

impl Axis {
    fn step(&self) -> f64 {
        WIDTH / self.starts.len() as f64
    }

    fn x(&self, index: usize) -> f64 {
        LEFT + index as f64 * self.step()
    }

    fn label(&self, index: usize) -> String {
        let format = match self.width_ms {
            ..1_000 => "%H:%M:%S%.1f",
            1_000..600_000 => "%H:%M:%S",
            _ => "%m-%d %H:%M",
        };
        self.starts.get(index).map(|start| start.strftime(format).to_string()).unwrap_or_default()
    }

    fn draw(&self, bottom: f64) -> Markup {
        let count = self.starts.len();
        html! {
            @for index in (0..count).step_by(count.div_ceil(MAX_TICKS).max(1)) {
                @let x = self.x(index).round();
                path.axis d={ "M" (x) " " (bottom) "v5" } {}
                text.tick x=(x.min(LEFT + WIDTH - 32.0)) y=(bottom + 18.0) { (self.label(index)) }
            }
        }
    }
}
