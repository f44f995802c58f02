//! The command line.

mod check;
mod environment;
mod error;
mod flags;
mod list;
mod lookup;
mod memory;
mod output;
mod parsers;
mod plugin;
#[cfg(test)]
mod reference;
mod run;
mod snapshot;
mod status;
mod wait;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

use self::{
    error::{Error, Result},
    output::print,
    plugin::Plugin,
};
use crate::{
    plugin::process,
    report::{logging, resource},
};

/// Keeps pod status true between a virtual Kubernetes cluster and its host.
#[derive(Parser)]
#[command(name = "pod-status-syncer", version)]
enum Cli {
    /// Run the daemon
    Run(Box<flags::Run>),
    /// Say what the hand-over or a change of rules would do, read-only. Exits 0 if safe, 1 if not, 2 on error
    Check(Box<check::Check>),
    /// List the vclusters on the host, and who writes their pod status. Exits 0, 1 if any has a fault, 2 on error
    List(list::List),
    /// Compare both clusters once, read-only. Exits 0 in sync, 1 on drift or if the plugin is dead, 2 on error
    Status(status::Status),
    /// Wait until the virtual control plane is active. Exits 0 if so, 1 on timeout, 2 if it cannot be
    Wait(wait::Wait),
    /// Manage the vcluster plugin
    #[command(subcommand)]
    Plugin(Plugin),
    /// Print the PodStatusSync CustomResourceDefinition
    Crd,
    /// Print shell completions
    Completions { shell: clap_complete::Shell },
}

/// The parser, with an environment variable for every flag.
fn command() -> clap::Command {
    // kubectl runs a program of this name for `kubectl pod-status`.
    let program = std::env::args_os().next().map(std::path::PathBuf::from).unwrap_or_default();
    let command = Cli::command().mut_subcommands(environment::attach);
    if program.ends_with("kubectl-pod_status") { command.bin_name("kubectl pod-status") } else { command }
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    crate::client::silence_token_panics();
    let result = if process::started_by_vcluster() {
        log_flags_in_vcluster().start();
        process::run_parent().map(|()| ExitCode::SUCCESS).map_err(Error::from)
    } else {
        let cli = command().try_get_matches().and_then(|matches| Cli::from_arg_matches(&matches));
        block_on(execute(cli.unwrap_or_else(|error| environment::blame(error).exit())))
    };
    logging::finish(result.as_ref().err().map(ToString::to_string));
    result.unwrap_or(ExitCode::from(2))
}

fn log_flags_in_vcluster() -> logging::LogFlags {
    logging::LogFlags { is_in_vcluster: true, ..crate::plugin::PluginKeys::from_environment().logs }
}

async fn execute(cli: Cli) -> Result<ExitCode> {
    match cli {
        Cli::Run(run) => return run.execute().await,
        Cli::Check(check) => return check.execute().await,
        Cli::List(list) => return list.execute().await,
        Cli::Status(status) => return status.execute().await,
        Cli::Wait(wait) => return wait.execute().await,
        Cli::Plugin(Plugin::Values(values)) => return values.execute().await,
        Cli::Plugin(Plugin::Install { dir, fallback }) => {
            crate::plugin::install(&dir, fallback).map_err(|error| {
                format!("cannot install into {}: {error}; give a writable directory", dir.display())
            })?
        }
        Cli::Plugin(Plugin::Serve { vcluster }) => {
            log_flags_in_vcluster().start_without_blocking();
            process::run_child(vcluster).await?;
        }
        Cli::Crd => print(output::yaml(&resource::definition())?.as_bytes())?,
        Cli::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), env!("CARGO_PKG_NAME"), &mut script);
            print(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// On one thread, since the work is mostly waiting, and passing it between threads would cost more than doing it.
fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    // A credential plugin or a name lookup that hangs must not hold up the exit.
    runtime.shutdown_background();
    result
}
