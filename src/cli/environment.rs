//! Every flag as an environment variable.

use std::{env, str::FromStr};

use clap::{
    ArgAction,
    builder::BoolishValueParser,
    error::{ContextKind, ContextValue},
};

use crate::sync::parse;

/// The environment variable for a flag.
pub fn variable(flag: &str) -> String {
    format!("POD_STATUS_SYNCER_{}", flag.to_uppercase().replace('-', "_"))
}

/// An empty variable counts as unset, since templates leave those behind.
pub fn attach(command: clap::Command) -> clap::Command {
    accept_yes_and_no(command).mut_args(|arg| match arg.get_long().map(variable) {
        Some(name) if env::var_os(&name).is_none_or(|value| !value.to_string_lossy().trim().is_empty()) => {
            arg.env(name).hide_env_values(true)
        }
        _ => arg,
    })
}

/// Lets the variable of a switch be `1`, `yes` or `on`, as well as `true`.
pub fn accept_yes_and_no(command: clap::Command) -> clap::Command {
    command.mut_args(|arg| match arg.get_action() {
        ArgAction::SetTrue => arg.value_parser(BoolishValueParser::new()),
        _ => arg,
    })
}

/// Has an error name the variable. clap names only the flag, even for a value that came from the environment.
pub fn blame(mut error: clap::Error) -> clap::Error {
    let Some(ContextValue::String(arg)) = error.get(ContextKind::InvalidArg) else { return error };
    let Some(flag) = arg.strip_prefix("--").and_then(|rest| rest.split([' ', '[', '=']).next()) else {
        return error;
    };
    let name = variable(flag);
    let is_it = |value: &ContextValue| env::var(&name).is_ok_and(|set| set == value.to_string());
    if error.get(ContextKind::InvalidValue).is_some_and(is_it) {
        error.insert(ContextKind::InvalidArg, ContextValue::String(format!("{name} (--{flag})")));
    }
    error
}

/// One occurrence of a repeatable flag, which may hold several items.
#[derive(Clone)]
pub struct CommaList<T>(Vec<T>);

impl<T: Clone> CommaList<T> {
    pub fn parse<E>(text: &str, item: fn(&str) -> Result<T, E>) -> Result<Self, E> {
        parse::list(text, item).map(Self)
    }

    /// `None` if the flag was not given at all.
    pub fn join(lists: &[Self]) -> Option<Vec<T>> {
        (!lists.is_empty()).then(|| lists.iter().flat_map(|list| list.0.clone()).collect())
    }
}

impl<T: Clone + FromStr> FromStr for CommaList<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        Self::parse(text, str::parse)
    }
}
