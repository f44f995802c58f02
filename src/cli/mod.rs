//! The command line.

mod admin;
mod fallback;
mod flags;
mod logging;
mod plugin;
#[cfg(test)]
mod reference;
mod run;
mod status;
mod table;
mod values;
mod wait;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::report::{LogLevel, resource};

const ENV_PREFIX: &str = "POD_STATUS_SYNCER_";

/// Ends a command with exit code 2, and one message that names the cause and the cure.
type Fatal = Box<dyn std::error::Error>;

/// Keeps pod status true between a virtual Kubernetes cluster and its host.
#[derive(Parser)]
#[command(name = "pod-status-syncer", version)]
enum Cli {
    /// Run the daemon
    Run(run::Run),
    /// Compare both clusters once, read-only. Exits 0 in sync, 1 on drift, 2 on error
    Status(status::Status),
    /// Wait until the virtual control plane is active. Exits 0 if so, 1 on timeout, 2 if it cannot be
    Wait(wait::Wait),
    /// Manage the vcluster plugin
    #[command(subcommand)]
    Plugin(plugin::Plugin),
    /// Print the PodStatusSync CustomResourceDefinition
    Crd,
    /// Print shell completions
    Completions { shell: clap_complete::Shell },
}

/// The parser, with an environment variable for every flag.
fn command() -> clap::Command {
    Cli::command().mut_subcommands(|command| {
        command.mut_args(|arg| match arg.get_long() {
            Some(flag) => {
                let variable = format!("{ENV_PREFIX}{}", flag.to_uppercase().replace('-', "_"));
                arg.env(variable).hide_env_values(true)
            }
            None => arg,
        })
    })
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let result = if crate::plugin::started_by_vcluster() {
        logging::LogFlags::in_vcluster(LogLevel::Info).start_without_blocking();
        block_on(async { crate::plugin::serve().await.map(|()| ExitCode::SUCCESS) })
    } else {
        execute(Cli::from_arg_matches(&command().get_matches()).unwrap_or_else(|error| error.exit()))
    };
    logging::finish(result.as_ref().err().map(ToString::to_string));
    result.unwrap_or(ExitCode::from(2))
}

fn execute(cli: Cli) -> Result<ExitCode, Fatal> {
    match cli {
        Cli::Run(run) => return block_on(run.execute()),
        Cli::Status(status) => return block_on(status.execute()),
        Cli::Wait(wait) => return block_on(wait.execute()),
        Cli::Plugin(plugin) => return plugin.execute(),
        Cli::Crd => print(serde_saphyr::to_string(&resource::definition())?.as_bytes())?,
        Cli::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), env!("CARGO_PKG_NAME"), &mut script);
            print(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// One thread: the work is all waiting, and handing it between threads would cost more than doing it.
fn block_on(command: impl Future<Output = Result<ExitCode, Fatal>>) -> Result<ExitCode, Fatal> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    // A credential plugin or a name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}

/// A reader that stops early, such as `head`, is no error.
fn print(output: &[u8]) -> io::Result<()> {
    io::stdout()
        .write_all(output)
        .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}
