//! Figures, and the table of goals that they go into.

use std::fmt::Display;

/// Several measurements of one thing.
#[derive(Clone, Default)]
pub struct Sample(pub Vec<f64>);

impl Sample {
    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// The median of each quarter of a series, as text, and whether the series is flat after the first.
    pub fn quarters(series: &[f64], decimals: usize) -> (String, bool) {
        let medians: Vec<f64> =
            series.chunks(series.len() / 4).map(|part| Self(part.into()).median()).collect();
        let shown: Vec<String> = medians.iter().map(|median| format!("{median:.decimals$}")).collect();
        (shown.join(", "), medians[3] < medians[1] * 1.1)
    }

    /// Each measurement set against the other sample's of the same round, which cancels the machine's drift.
    pub fn against(&self, other: &Self, compare: impl Fn(f64, f64) -> f64) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(&own, &other)| compare(own, other)).collect())
    }

    /// The median, and the quartiles in brackets.
    pub fn show(&self, decimals: usize, unit: &str) -> String {
        let [low, median, high] = [0.25, 0.5, 0.75].map(|share| self.quantile(share));
        format!("{median:.decimals$}{unit} ({low:.decimals$} to {high:.decimals$})")
    }

    /// The median, and how far the true one may be from it: half of its 95% confidence interval, by ranks.
    pub fn show_with_error(&self, decimals: usize, unit: &str) -> String {
        let reach = (0.98 / (self.0.len() as f64).sqrt()).min(0.5);
        let error = (self.quantile(0.5 + reach) - self.quantile(0.5 - reach)) / 2.0;
        format!("{:.decimals$}{unit} ± {error:.decimals$}", self.median())
    }

    fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let position = share * sorted.len().saturating_sub(1) as f64;
        let at = |index: f64| sorted.get(index as usize).copied().unwrap_or(f64::NAN);
        at(position.floor()) + (at(position.ceil()) - at(position.floor())) * position.fract()
    }
}

/// Printed row by row, in Markdown.
pub struct Table {
    missed: usize,
}

impl Table {
    pub fn begin() -> Self {
        println!("| What | Measured | Goal | Met |\n|---|---|---|---|");
        Self { missed: 0 }
    }

    /// A figure that has no goal of its own.
    pub fn note(&mut self, what: &str, figure: impl Display) {
        println!("| {what} | {figure} | | |");
    }

    pub fn goal(&mut self, what: &str, figure: impl Display, goal: &str, is_met: bool) {
        self.missed += usize::from(!is_met);
        println!("| {what} | {figure} | {goal} | {} |", if is_met { "yes" } else { "**no**" });
    }

    pub fn all_met(&self) -> bool {
        self.missed == 0
    }
}
