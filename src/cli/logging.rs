//! Logs, on standard error.

use std::{
    io::{self, Write},
    sync::OnceLock,
};

use clap::{Args, ValueEnum};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

static FORMAT: OnceLock<Format> = OnceLock::new();

#[derive(Clone, Copy, ValueEnum)]
enum Level {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(Args)]
#[command(next_help_heading = "Logs")]
pub struct LogFlags {
    /// The least severe level to log
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    log_level: Level,

    /// One line of text, or one JSON object, an entry
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: Format,
}

impl LogFlags {
    pub fn start(&self) {
        let level = match self.log_level {
            Level::Error => LevelFilter::ERROR,
            Level::Warn => LevelFilter::WARN,
            Level::Info => LevelFilter::INFO,
            Level::Debug => LevelFilter::DEBUG,
            Level::Trace => LevelFilter::TRACE,
        };
        // Libraries stay silent at every level: theirs are the logs that quote requests and replies.
        let logs =
            tracing_subscriber::registry().with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level));
        let lines = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
        match FORMAT.get_or_init(|| self.log_format) {
            Format::Text => logs.with(lines).init(),
            Format::Json => logs.with(lines.json().flatten_event(true)).init(),
        }
    }
}

/// The last words of a command, in the style of clap's own unless logs are JSON.
pub fn fatal(message: &str) {
    if FORMAT.get() == Some(&Format::Json) {
        tracing::error!("{message}");
    } else {
        writeln!(io::stderr(), "error: {message}").ok();
    }
}
