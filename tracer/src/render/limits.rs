//! The options `--max-loss` and `--max-latency`.

use podpath_analysis::diagnose::Limits;

#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct LimitOptions {
    /// Exit with 1 if a path between nodes loses more of its packets than this, as in 1%
    #[arg(long, value_name = "PERCENT", value_parser = percent, allow_hyphen_values = true)]
    max_loss: Option<f64>,

    /// Exit with 1 if a flow's round trip plus its server's delay is longer than this, as in 50ms
    #[arg(long, value_name = "TIME", value_parser = milliseconds, allow_hyphen_values = true)]
    max_latency: Option<f64>,
}

impl LimitOptions {
    pub fn limits(self) -> Limits {
        Limits { max_loss_percent: self.max_loss, max_latency_ms: self.max_latency }
    }
}

/// The sign is required, because 0.5 could also mean half of the packets.
fn percent(text: &str) -> Result<f64, &'static str> {
    let number = text.strip_suffix('%').or((text == "0").then_some(text));
    let percent = number.and_then(|number| number.trim().parse().ok());
    percent
        .filter(|percent| (0.0..=100.0).contains(percent))
        .ok_or("give a share from 0% to 100%, as in 1% or 0.5%")
}

fn milliseconds(text: &str) -> Result<f64, &'static str> {
    let time = humantime::parse_duration(text).ok().filter(|time| !time.is_zero());
    time.map(|time| time.as_nanos() as f64 / 1e6)
        .ok_or("give a time above zero with its unit, as in 50ms or 2s")
}
