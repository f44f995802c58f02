//! Holds the modules to the order that src/lib.rs gives.

use std::{fs, path::Path};

const MODULES: [&str; 7] = ["sync", "leadership", "client", "report", "controller", "plugin", "cli"];

/// The first segment of each path that follows `crate::`, also inside one pair of braces.
fn imported_modules(code: &str) -> Vec<&str> {
    let mut found = Vec::new();
    for (start, _) in code.match_indices("crate::") {
        let (rest, mut depth) = (&code[start + "crate::".len()..], 0);
        let mut starts = vec![0];
        for (at, character) in rest.char_indices().take_while(|_| rest.starts_with('{')) {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (0, _) => break,
                (1, '{' | ',') => starts.push(at + 1),
                _ => {}
            }
        }
        found.extend(starts.into_iter().filter_map(|at| rest[at..].trim_start().split("::").next()));
    }
    found
}

#[test]
fn each_module_imports_only_from_those_above_it() {
    assert_eq!(imported_modules("use crate::{a::{b::C, d::E}, f::G}; crate::h::i()")[1..], ["a", "f", "h"]);
    for (index, module) in MODULES.into_iter().enumerate() {
        let mut paths = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(module)];
        while let Some(path) = paths.pop() {
            if path.is_dir() {
                paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
                continue;
            }
            let code = fs::read_to_string(&path).unwrap();
            let from_below =
                imported_modules(&code).into_iter().find(|name| MODULES[index + 1..].contains(name));
            assert_eq!(from_below, None, "{}", path.display());
        }
    }
}
