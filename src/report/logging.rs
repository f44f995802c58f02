//! Sets up the log, on standard error.

use std::{
    io::{self, Write},
    sync::{OnceLock, mpsc},
    time::Duration,
};

use clap::{Args, ValueEnum};
use parking_lot::Mutex;
use tracing::{Event, Level, Subscriber, level_filters::LevelFilter};
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{
    filter::Targets,
    fmt::{self, FmtContext, FormatEvent, FormatFields, MakeWriter, format::Writer},
    prelude::*,
    registry::LookupSpan,
};

/// Lines that may wait for a reader of standard error, before more are dropped.
const BUFFERED_LINES: usize = 4096;
const LAST_LINES: Duration = Duration::from_secs(1);

static WRITER_THREAD: Mutex<Option<WorkerGuard>> = Mutex::new(None);
static FORMAT: OnceLock<Format> = OnceLock::new();

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    Text,
    Json,
    /// Inside vcluster, which passes on only lines that start with a level.
    #[value(skip)]
    Plugin,
}

#[derive(Args)]
#[command(next_help_heading = "Logs")]
pub struct LogFlags {
    /// The least severe level to log
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    log_level: LogLevel,

    /// Whether each entry is a line of text or a JSON object
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: Format,
}

struct PluginLine;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N>
    for PluginLine
{
    fn format_event(&self, context: &FmtContext<S, N>, mut line: Writer, event: &Event) -> std::fmt::Result {
        // vcluster drops lines below INFO.
        let level = Level::INFO.min(*event.metadata().level());
        write!(line, "[{level}] pod-status-syncer: ")?;
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

impl LogFlags {
    pub fn in_vcluster(log_level: LogLevel) -> Self {
        Self { log_level, log_format: Format::Plugin }
    }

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
        let level = match self.log_level {
            LogLevel::Error => LevelFilter::ERROR,
            LogLevel::Warn => LevelFilter::WARN,
            LogLevel::Info => LevelFilter::INFO,
            LogLevel::Debug => LevelFilter::DEBUG,
            LogLevel::Trace => LevelFilter::TRACE,
        };
        // Libraries stay silent at every level, since their logs quote requests and replies.
        let logs =
            tracing_subscriber::registry().with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level));
        let lines = fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
        match FORMAT.get_or_init(|| self.log_format) {
            Format::Text => logs.with(lines).init(),
            Format::Json => logs.with(lines.json().flatten_event(true)).init(),
            Format::Plugin => logs.with(lines.event_format(PluginLine)).init(),
        }
    }
}

/// Writes the lines that still wait, and then any fatal error: in the style of clap's errors, unless a program
/// reads the log.
pub fn finish(mut fatal: Option<String>) {
    if FORMAT.get().is_some_and(|format| *format != Format::Text)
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
