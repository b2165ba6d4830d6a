//! Draws a diagram as SVG. Each node is a column, and the line of stops winds through them: down the first, across
//! the network, up the next. The request and the reply run beside the stops, in a lane each.

use maud::{Markup, html};

use super::diagram::{Diagram, Position, Shape, Stop};
use crate::render::{phrases, times};
use podpath_analysis::diagnose::{FlowReport, Timing};
use podpath_analysis::path::Direction;

const COLUMN: i32 = 370;
/// Between two columns, and between each two of more.
const GAP: i32 = 190;
const NARROW_GAP: i32 = 60;
const ROW: i32 = 50;
const TITLE: i32 = 34;
/// The strip of a column that the lanes run in, and their distance from its middle.
const LANES: i32 = 64;
const LANE: i32 = 11;
/// Above and below the columns, where the lanes cross the network.
const BAND: i32 = 76;
/// What fits on a line of a stop's box.
const MAX_CHARACTERS: usize = 38;

/// The same, if the line also has a time.
const MAX_BESIDE_TIME: usize = 28;

struct Column<'a> {
    first: usize,
    stops: &'a [Stop<'a>],
}

struct Layout<'a> {
    columns: Vec<Column<'a>>,
    rows: i32,
    top: i32,
    gap: i32,
}

pub fn figure(flow: &FlowReport) -> Markup {
    let diagram = Diagram::of(flow);
    let layout = Layout::of(&diagram);
    let width = layout.left(layout.columns.len()) - layout.gap + 1;
    let height = layout.bottom() + if layout.columns.len() > 1 { BAND } else { 2 };
    let label = format!("{}: {}", phrases::client_to_server(flow), phrases::verdict(&flow.verdict));
    let packet = |direction| {
        let first = flow.hops.iter().find(|hop| hop.direction == direction);
        first.map(|hop| format!(": {}", hop.packet)).unwrap_or_default()
    };
    html! {
        figure.scroll {
            svg role="img" aria-label=(label) width=(width) height=(height) viewBox={ "0 0 " (width) " " (height) } {
                @for place in 0..layout.columns.len() { (layout.column(place, &diagram)) }
                @for place in 1..layout.columns.len() { (layout.network(place - 1)) }
                (layout.times(&diagram, &flow.timing))
                (layout.lane(&diagram, Direction::Request, 0, diagram.request_end))
                @if let Some((start, end)) = diagram.reply { (layout.lane(&diagram, Direction::Reply, start, end)) }
            }
            figcaption.faint {
                "─▶ request" (packet(Direction::Request))
                @if diagram.reply.is_some() { "\u{2003}╌▷ reply" (packet(Direction::Reply)) }
            }
        }
    }
}

impl<'a> Layout<'a> {
    fn of(diagram: &'a Diagram<'a>) -> Self {
        let mut next = 0;
        let columns: Vec<_> = (diagram.stops.chunk_by(|a, b| a.node == b.node))
            .map(|stops| {
                next += stops.len();
                Column { first: next - stops.len(), stops }
            })
            .collect();
        let rows = columns.iter().map(|column| column.stops.len() as i32).max().unwrap_or_default();
        let (top, gap) = if columns.len() > 2 { (BAND, NARROW_GAP) } else { (1, GAP) };
        Self { rows, top, gap, columns }
    }

    fn left(&self, column: usize) -> i32 {
        1 + column as i32 * (COLUMN + self.gap)
    }

    fn bottom(&self) -> i32 {
        self.top + TITLE + self.rows * ROW + 4
    }

    /// The first column has its lanes on the right, toward the network.
    fn lanes_x(&self, column: usize) -> i32 {
        if column == 0 { COLUMN - LANES / 2 } else { self.left(column) + LANES / 2 }
    }

    /// Where the lanes cross from this column to the next.
    fn crossing_y(&self, column: usize) -> i32 {
        if descends(column) { self.bottom() + 30 } else { self.top - 30 }
    }

    fn column_of(&self, stop: usize) -> usize {
        self.columns.iter().rposition(|column| column.first <= stop).unwrap_or_default()
    }

    /// Each column's stops end at its bottom, so that the NICs are side by side.
    fn stop_y(&self, stop: usize) -> i32 {
        let place = self.column_of(stop);
        let (first, count) = self.columns.get(place).map_or((0, 0), |it| (it.first, it.stops.len()));
        let from_bottom = if descends(place) { first + count - 1 - stop } else { stop - first };
        self.bottom() - 4 - ROW / 2 - from_bottom as i32 * ROW
    }

    fn column(&self, place: usize, diagram: &Diagram<'_>) -> Markup {
        let Some(Column { first, stops }) = self.columns.get(place) else { return html! {} };
        let (left, node) = (self.left(place), stops.first().and_then(|stop| stop.node));
        let x = left + if place == 0 { 12 } else { LANES };
        let (Position::At(reached) | Position::After(reached)) = diagram.request_end;
        html! {
            rect.node.unreached[node.is_none()] x=(left) y=(self.top) width=(COLUMN) height=(self.bottom() - self.top) rx="8" {}
            text.name x=(x) y=(self.top + 23) { (shortened(node.unwrap_or("on no known node"))) }
            @for (stop, index) in stops.iter().zip(*first..) {
                @let y = self.stop_y(index);
                g.stop.end[stop.shape == Shape::End].failure[stop.shape == Shape::Failure].unreached[index > reached] {
                    title { (stop.title) " " (stop.note) }
                    rect x=(x) y=(y - 21) width=(COLUMN - LANES - 12) height="42" rx=(if stop.shape == Shape::End { 14 } else { 3 }) {}
                    text.title x=(x + 10) y=(if stop.note.is_empty() { y + 4 } else { y - 3 }) { (shortened(&stop.title)) }
                    text.note x=(x + 10) y=(y + 13) { (shortened(&stop.note)) }
                }
            }
        }
    }

    /// The median time inside each node, beside its name, and from stop to stop. Between two nodes, the round trip
    /// and the wait for the server.
    fn times(&self, diagram: &Diagram<'_>, timing: &Timing) -> Markup {
        let right = |column| self.left(column) + COLUMN - if column == 0 { LANES + 8 } else { 20 };
        let inside_node = |column: &Column<'_>| {
            let node =
                column.stops.first()?.node.filter(|node| node.chars().count() <= MAX_BESIDE_TIME - 8)?;
            timing.nodes.iter().find(|time| time.node == node).map(|time| time.median_ms)
        };

        html! {
            @for (index, column) in self.columns.iter().enumerate() {
                @if let Some(time) = inside_node(column) {
                    text.time x=(right(index)) y=(self.top + 23) { "median " (times::duration(time)) }
                }
            }
            @for (index, stop) in diagram.stops.iter().enumerate() {
                @if let Some(delay) = stop.delay_ms().filter(|_| stop.note.chars().count() <= MAX_BESIDE_TIME) {
                    text.time x=(right(self.column_of(index))) y=(self.stop_y(index) + 13) { "+" (times::duration(delay)) }
                }
            }
            @if self.columns.len() == 2 {
                @let waits = [("round trip", timing.round_trip_ms), ("server", timing.server_ms)];
                @let measured = waits.into_iter().filter_map(|(what, time)| Some((what, time?)));
                @for ((what, time), row) in measured.zip(0..) {
                    text.time.between x=(COLUMN + self.gap / 2) y=(self.top + 23 + 18 * row) { (what) " " (times::duration(time)) }
                }
            }
        }
    }

    /// What lies between a column and the next.
    fn network(&self, place: usize) -> Markup {
        let leaving = self.columns.get(place).and_then(|column| column.stops.last());
        let entering = self.columns.get(place + 1).and_then(|column| column.stops.first());
        let Some(tunnel) = leaving.into_iter().chain(entering).find_map(|stop| stop.tunnel) else {
            return html! {};
        };
        let (x, y) = (self.left(place) + COLUMN, self.crossing_y(place));
        html! {
            rect.tunnel x=(x) y=(y - 22) width=(self.gap) height="44" rx="22" {}
            text.label x=(x + self.gap / 2) y=(if descends(place) { y + 40 } else { y - 30 }) { (phrases::tunnel(tunnel)) }
        }
    }

    /// The request keeps to the right of the line, as seen from the client.
    fn point(&self, position: Position, direction: Direction) -> (i32, i32) {
        let side = if direction == Direction::Request { LANE } else { -LANE };
        let (Position::At(stop) | Position::After(stop)) = position;
        let column = self.column_of(stop);
        match position {
            Position::At(_) => {
                (self.lanes_x(column) + if descends(column) { -side } else { side }, self.stop_y(stop))
            }
            Position::After(_) => (self.left(column) + COLUMN + self.gap / 2, self.crossing_y(column) + side),
        }
    }

    fn lane(&self, diagram: &Diagram<'_>, direction: Direction, start: usize, end: Position) -> Markup {
        let is_request = direction == Direction::Request;
        let (from, to) = if is_request { (Position::At(start), end) } else { (end, Position::At(start)) };
        // In half steps, so that a crossing has a number too.
        let rank = |position| match position {
            Position::At(stop) => 2 * stop,
            Position::After(stop) => 2 * stop + 1,
        };
        let mut path = String::new();
        for half in rank(from)..=rank(to) {
            let stop = half / 2;
            let position = if half % 2 == 0 { Position::At(stop) } else { Position::After(stop) };
            let (x, y) = self.point(position, direction);
            match position {
                _ if path.is_empty() => path = format!("M{x} {y}"),
                Position::At(_) => path += &format!("H{x}V{y}"),
                Position::After(_) if self.column_of(stop) != self.column_of(stop + 1) => {
                    path += &format!("V{y}H{x}")
                }
                Position::After(_) => {}
            }
        }
        let result = diagram.failure.filter(|&(failed, _)| failed == direction).map(|(_, result)| result);
        let seen = diagram.stops.iter().enumerate().filter(|&(place, stop)| {
            let is_seen = if is_request { stop.request } else { stop.reply };
            is_seen || (result.is_none() && end == Position::At(place))
        });
        html! {
            g.lane.reply[!is_request] {
                path.line d=(path) {}
                @for (place, _) in seen {
                    @let (x, y) = self.point(Position::At(place), direction);
                    @let tip = if descends(self.column_of(place)) == is_request { 6 } else { -6 };
                    path.arrow d=(format!("M{} {}h12l-6 {}z", x - 6, y - tip, 2 * tip)) {}
                }
            }
            @if let Some(result) = result {
                @let (x, y) = self.point(end, direction);
                g.cross {
                    circle cx=(x) cy=(y) r="11" {}
                    @if diagram.is_unknown {
                        text.label.unknown x=(x) y=(y + 5) { "?" }
                    } @else {
                        path d=(format!("M{} {}l10 10m0 -10l-10 10", x - 5, y - 5)) {}
                    }
                    @if let Position::After(stop) = end {
                        @let column = self.column_of(stop);
                        text.label x=(x) y=(self.crossing_y(column) + if descends(column) { -30 } else { 40 }) { (result) }
                    }
                }
            }
        }
    }
}

fn descends(column: usize) -> bool {
    column.is_multiple_of(2)
}

/// Names differ at both ends, so the middle is cut.
fn shortened(text: &str) -> String {
    let count = text.chars().count();
    if count <= MAX_CHARACTERS {
        return text.to_owned();
    }
    let kept = MAX_CHARACTERS / 2;
    text.chars().take(kept - 1).chain(['…']).chain(text.chars().skip(count - kept)).collect()
}
