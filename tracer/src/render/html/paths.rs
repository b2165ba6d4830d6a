//! The loss and the round trip between each pair of nodes.

use maud::{Markup, html};

use crate::render::times;
use podpath_analysis::diagnose::PathReport;
use podpath_analysis::prose::counted;

const MAX_ROWS: usize = 40;

pub fn section(paths: &[PathReport]) -> Markup {
    html! {
        @if !paths.is_empty() {
            section #paths {
                h2 { "Between the nodes" }
                table {
                    thead { tr { @for title in times::PATH_COLUMNS { th scope="col" { (title) } } } }
                    @for path in times::worst_first(paths).into_iter().take(MAX_ROWS) {
                        tr.unsure[times::lost(path) > 0] { @for cell in times::path_row(path) { td { (cell) } } }
                    }
                }
                @if paths.len() > MAX_ROWS {
                    p.faint { "… and " (counted((paths.len() - MAX_ROWS) as u64, "more path")) "; -o json lists them." }
                }
            }
        }
    }
}
