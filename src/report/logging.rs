//! Sets up the log, on standard error.

use std::{
    io::{self, Write},
    sync::{OnceLock, mpsc},
    time::Duration,
};

use clap::{Args, ValueEnum};
use parking_lot::Mutex;
use tracing::{Event, Level, Subscriber, info, warn};
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    Registry,
    filter::Targets,
    fmt::{self, FmtContext, FormatEvent, FormatFields, MakeWriter, format::Writer},
    prelude::*,
    registry::LookupSpan,
    reload,
};

use super::limits::Limits;
use crate::{
    leadership::LOG_LEVEL,
    sync::{Json, printable},
};

/// Lines that may wait for a reader of standard error, before more are dropped.
const BUFFERED_LINES: usize = 4096;
const LAST_LINES: Duration = Duration::from_secs(1);

static WRITER_THREAD: Mutex<Option<WorkerGuard>> = Mutex::new(None);
static STARTED: OnceLock<(LogFlags, reload::Handle<Targets, Registry>)> = OnceLock::new();
/// As a JSON string.
static VCLUSTER: OnceLock<Json> = OnceLock::new();

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, strum::IntoStaticStr)]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Args, Clone, Copy, Debug, Default, PartialEq)]
#[command(next_help_heading = "Logs")]
pub struct LogFlags {
    /// The least severe level to log
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    pub log_level: LogLevel,

    /// Whether each entry is a line of text or a JSON object
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    pub log_format: LogFormat,

    /// vcluster passes on only the lines that start with a level.
    #[arg(skip)]
    pub is_in_vcluster: bool,
}

/// Adds what every line has to the library's own format.
struct Line<F> {
    inner: F,
    flags: LogFlags,
}

impl<S, N, F> FormatEvent<S, N> for Line<F>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
    F: FormatEvent<S, N>,
{
    fn format_event(&self, context: &FmtContext<S, N>, mut line: Writer, event: &Event) -> std::fmt::Result {
        if self.flags.is_in_vcluster {
            // vcluster drops lines below INFO. A JSON entry has its true level inside.
            write!(line, "[{}] pod-status-syncer: ", Level::INFO.min(*event.metadata().level()))?;
        }
        let mut entry = String::with_capacity(512);
        self.inner.format_event(context, Writer::new(&mut entry), event)?;
        let entry = entry.trim_end();
        match (VCLUSTER.get().map(Json::text), self.flags.log_format) {
            (Some(name), LogFormat::Json) => {
                writeln!(line, r#"{},"vcluster":{name}}}"#, entry.strip_suffix('}').unwrap_or(entry))
            }
            (Some(name), LogFormat::Text) => writeln!(line, "{entry} vcluster={name}"),
            (None, _) => writeln!(line, "{entry}"),
        }
    }
}

/// Libraries stay silent at every level, since their logs quote requests and replies.
fn filter(level: LogLevel) -> Targets {
    let level = <&str>::from(level).parse().unwrap_or(Level::INFO);
    Targets::new().with_target(env!("CARGO_CRATE_NAME"), level)
}

/// `text` is the value of the Lease's annotation, whether or not that has changed.
pub fn apply_log_level(text: Option<&str>) {
    static LAST: Mutex<Option<String>> = Mutex::new(None);
    let Some((flags, handle)) = STARTED.get() else { return };
    if std::mem::replace(&mut *LAST.lock(), text.map(str::to_owned)).as_deref() == text {
        return;
    }
    let level = text.and_then(|text| LogLevel::from_str(text.trim(), true).ok());
    handle.reload(filter(level.unwrap_or(flags.log_level))).ok();
    match (text, level) {
        (Some(text), Some(_)) => {
            info!(to = text.trim(), annotation = LOG_LEVEL, "the Lease sets the log level")
        }
        (Some(text), None) => warn!(
            value = printable(text),
            annotation = LOG_LEVEL,
            "the Lease names no log level; write error, warn, info, debug or trace"
        ),
        (None, _) => info!("the log level is the configured one again"),
    }
}

/// Every line from now on has this name. A process serves one vcluster, so the first name stays.
pub fn name_vcluster(name: &str) {
    VCLUSTER.get_or_init(|| Json::of(&name));
}

impl LogFlags {
    pub fn start(&self) {
        self.start_with(io::stderr);
    }

    /// For the daemon, which must go on even if nothing reads its log. Returns the count of dropped lines.
    pub fn start_without_blocking(&self) -> ErrorCounter {
        let builder = NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).thread_name("log");
        let (writer, guard) = builder.finish(io::stderr());
        *WRITER_THREAD.lock() = Some(guard);
        let dropped = writer.error_counter();
        self.start_with(writer);
        dropped
    }

    fn start_with(&self, writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static) {
        let (filter, handle) = reload::Layer::new(filter(self.log_level));
        let logs = tracing_subscriber::registry().with(filter).with(Limits);
        let lines = fmt::layer().with_writer(writer).log_internal_errors(false);
        let format = fmt::format().with_target(false);
        let flags = *self;
        STARTED.get_or_init(|| (flags, handle));
        if self.log_format == LogFormat::Json {
            let inner = format.json().flatten_event(true);
            logs.with(lines.json().event_format(Line { inner, flags })).init();
        } else if self.is_in_vcluster {
            let inner = format.without_time().with_level(false);
            logs.with(lines.event_format(Line { inner, flags })).init();
        } else {
            logs.with(lines.event_format(Line { inner: format, flags })).init();
        }
    }
}

/// Writes the lines that still wait, and then any fatal error: in the style of clap's errors, unless a program
/// reads the log.
pub fn finish(mut fatal: Option<String>) {
    if STARTED.get().is_some_and(|(flags, _)| flags.is_in_vcluster || flags.log_format == LogFormat::Json)
        && let Some(message) = fatal.take()
    {
        tracing::error!("{message}");
    }
    let print_error = move || fatal.map(|message| writeln!(io::stderr(), "error: {message}"));
    let Some(guard) = WRITER_THREAD.lock().take() else {
        print_error();
        return;
    };
    // On a thread of its own, because a reader that has stopped would block either write for good.
    let (done, finished) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        drop(guard);
        print_error();
        drop(done);
    });
    finished.recv_timeout(LAST_LINES).ok();
}
