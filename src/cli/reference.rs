//! Holds the docs to the code. `UPDATE_DOCS=1 cargo test --lib` rewrites the flag tables.

use std::{collections::BTreeMap, fs};

use strum::VariantArray;

use crate::sync::health::{Mode, Reason, State};

const FLAGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/commands.md");
const MARKER: &str = "<!-- Generated from the parser; see src/cli/reference.rs. -->\n";

fn row(arg: &clap::Arg, flag: &str) -> String {
    let takes_value = arg.get_action().takes_values();
    let choices: Vec<_> = arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
    let value = match arg.get_value_names() {
        _ if !takes_value => String::new(),
        Some([name, ..]) if arg.is_require_equals_set() => format!("[={name}]"),
        Some([name, ..]) if choices.is_empty() => format!(" {name}"),
        _ => format!(" {}", choices.join("\\|")),
    };
    let default = match arg.get_default_values() {
        _ if arg.is_required_set() => "required".to_owned(),
        [default, ..] if takes_value => format!("`{}`", default.display()),
        _ => String::new(),
    };
    let short = arg.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
    format!("| `{short}--{flag}{value}` | {default} | {} |\n", arg.get_help().unwrap())
}

#[test]
fn the_flag_reference_matches_the_parser() {
    let parser = super::command();
    let mut flags = Vec::<(String, Vec<String>)>::new();
    for command in parser.get_subcommands() {
        for (arg, flag) in command.get_arguments().filter_map(|arg| Some((arg, arg.get_long()?))) {
            let (row, name) = (row(arg, flag), format!("`{}`", command.get_name()));
            match flags.iter_mut().find(|(known, _)| *known == row) {
                Some((_, commands)) => commands.push(name),
                None => flags.push((row, vec![name])),
            }
        }
    }
    let mut tables = BTreeMap::<_, String>::new();
    for (row, commands) in flags {
        *tables.entry((std::cmp::Reverse(commands.len()), commands.join(", "))).or_default() += &row;
    }
    let section = |((_, commands), rows)| {
        format!("\n## Flags of {commands}\n\n| Flag | Default | Meaning |\n|---|---|---|\n{rows}")
    };
    let generated: String = tables.into_iter().map(section).collect();

    let page = fs::read_to_string(FLAGS).unwrap();
    let (prose, tables) = page.split_once(MARKER).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(FLAGS, format!("{prose}{MARKER}{generated}")).unwrap();
    }
    assert_eq!(tables, generated, "run UPDATE_DOCS=1 cargo test --lib, and then the tests again");
}

#[test]
fn the_health_page_has_every_reason_mode_and_state() {
    let reasons = Reason::VARIANTS.iter().map(<&str>::from);
    let (modes, states) = (Mode::VARIANTS.iter().map(<&str>::from), State::VARIANTS.iter().map(<&str>::from));
    for name in reasons.chain(modes).chain(states) {
        assert!(include_str!("../../docs/reference/health.md").contains(&format!("| `{name}` |")), "{name}");
    }
}
