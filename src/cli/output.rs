//! What the commands that print a report share.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{Args, ValueEnum};
use serde::Serialize;
use tabwriter::TabWriter;

use super::Result;

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Table,
    Json,
    Yaml,
}

#[derive(Args)]
pub struct OutputFlag {
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: Format,
}

impl OutputFlag {
    pub fn show(&self, report: &impl Serialize, tables: String, is_well: bool) -> Result<ExitCode> {
        let text = match self.output {
            Format::Table => tables,
            Format::Json => serde_json::to_string_pretty(report).map_err(io::Error::from)? + "\n",
            Format::Yaml => yaml(report)?,
        };
        print(text.as_bytes())?;
        Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    /// A part of the tables, which a person should not have to wait for.
    pub fn show_early(&self, text: &str) -> io::Result<()> {
        if matches!(self.output, Format::Table) { print(text.as_bytes()) } else { Ok(()) }
    }

    /// One of many entries, of which a program can read each as it comes.
    pub fn stream(&self, entry: &impl Serialize, line: String) -> io::Result<()> {
        let text = match self.output {
            Format::Table => line,
            Format::Json => serde_json::to_string(entry)? + "\n",
            Format::Yaml => format!("---\n{}", yaml(entry)?),
        };
        io::stdout().write_all(text.as_bytes())
    }
}

pub fn yaml(value: &impl Serialize) -> io::Result<String> {
    serde_saphyr::to_string(value).map_err(io::Error::other)
}

/// A table in the style of kubectl's. Cells must have passed through `printable`, which leaves no tab or line break.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = TabWriter::new(Vec::new()).padding(3);
    // Writing to memory cannot fail.
    writeln!(table, "{}", header.join("\t")).ok();
    for row in rows {
        writeln!(table, "{}", row.join("\t")).ok();
    }
    String::from_utf8_lossy(&table.into_inner().unwrap_or_default()).into_owned()
}

/// A reader that stops early, such as `head`, is no error.
pub fn print(output: &[u8]) -> io::Result<()> {
    io::stdout()
        .write_all(output)
        .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}
