//! `PODPATH_LOG=debug`: the loader's, the verifier's and the probes' own diagnostics, on standard error.

use log::{LevelFilter, Log, Metadata, Record};

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        // The libraries warn about what a kernel lacks whether or not podpath needs it.
        match metadata.target() {
            own if own.starts_with("podpath") => true,
            // It logs every call that it relocates.
            parser if parser.starts_with("aya_obj") => log::max_level() == LevelFilter::Trace,
            _ => log::max_level() >= LevelFilter::Debug,
        }
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            let level = record.level().as_str().to_lowercase().replace("warn", "warning");
            crate::render::error(format_args!("{level}: {}", record.args()));
        }
    }

    fn flush(&self) {}
}

pub fn install() {
    let level = std::env::var("PODPATH_LOG").ok().and_then(|level| level.parse().ok());
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(level.unwrap_or(LevelFilter::Warn));
    }
}
