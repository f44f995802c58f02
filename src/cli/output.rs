//! What the commands that print a report share.

use std::process::ExitCode;

use clap::{Args, ValueEnum};
use serde::Serialize;

use super::{Fatal, print};
use crate::{controller::parse, inspect::memory};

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
    pub fn show(&self, report: &impl Serialize, tables: String, is_well: bool) -> Result<ExitCode, Fatal> {
        let text = match self.output {
            Format::Table => tables,
            Format::Json => serde_json::to_string_pretty(report)? + "\n",
            Format::Yaml => serde_saphyr::to_string(report)?,
        };
        print(text.as_bytes())?;
        Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}

#[derive(Args)]
pub struct MemoryFlag {
    /// Hold this much of pods at once, and list again for the rest; by default half of what its container has left
    #[arg(long, value_name = "SIZE", value_parser = parse::size)]
    max_memory: Option<usize>,
}

impl MemoryFlag {
    pub fn budget(&self) -> Result<Option<usize>, String> {
        self.max_memory.map_or_else(memory::budget, |bytes| Ok(Some(bytes)))
    }
}
