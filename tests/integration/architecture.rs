//! Checks the source text in `src` against the rules on imports and types in `docs/architecture.md`.
//!
//! The rules apply to the code that the binary is built from. Code that is only built for tests may import anything.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use regex::Regex;

/// Every module may import these modules. Each of them may import the ones listed before it.
const BASICS: &[&str] = &[
    "table_id",
    "error",
    "events",
    "environment",
    "units",
    "settings",
    "storage",
    "kafka_client",
    "schema_registry",
    "logging",
];
/// Each of these modules may import `BASICS` and the modules listed beside it.
const LAYERS: &[(&str, &[&str])] = &[
    ("changelog", &[]),
    ("connector", &["changelog"]),
    ("table", &["changelog"]),
    ("catalogs", &["changelog", "connector", "table"]),
    ("expression", &["changelog", "connector"]),
    ("routing", &["changelog", "connector", "expression"]),
    ("pipeline", &["changelog", "connector", "routing"]),
    ("sources", &["changelog", "connector"]),
    ("sinks", &["changelog", "connector"]),
    ("sinks/lake", &["changelog", "connector", "table", "catalogs"]),
    ("registry", &["connector"]),
];
/// The user-facing modules. Each may import all of `BASICS` and `LAYERS`, and the modules listed before it.
const APPLICATIONS: &[&str] = &["allocator", "query", "status", "serve", "verify", "cli"];
const MOST_FILES_FOR_A_TYPE: usize = 2;

struct File {
    /// The module's path, such as `["sources", "mysql", "log"]`.
    module: Vec<String>,
    /// The file's text without comments, literals and test-only items.
    code: String,
}

/// The root module and all modules below it.
fn read_crate() -> Vec<File> {
    let noise = Regex::new(r##"(?s)//[^\n]*|\br#".*?"#|\br"[^"]*"|"(\\.|[^"\\])*"|'(\\.|[^'\\])'"##).unwrap();
    let declaration = Regex::new(r"\bmod (\w+);").unwrap();
    let (mut files, mut unread) = (Vec::new(), vec![Vec::<String>::new()]);
    while let Some(module) = unread.pop() {
        let base = Path::new("src").join(module.join("/"));
        let candidates = [base.join("lib.rs"), base.join("mod.rs"), base.with_extension("rs")];
        let text = candidates.iter().find_map(|path| std::fs::read_to_string(path).ok()).unwrap();
        let code = without_test_items(&noise.replace_all(&text, ""));
        unread.extend(declaration.captures_iter(&code).map(|child| [&module[..], &[child[1].to_owned()]].concat()));
        files.push(File { module, code });
    }
    files
}

fn without_test_items(mut code: &str) -> String {
    let mut kept = String::new();
    let attributes = ["#[cfg(test)]", "#[cfg(any(test, fuzzing))]"];
    while let Some(start) = attributes.iter().filter_map(|attribute| code.find(attribute)).min() {
        kept += &code[..start];
        // An item ends with its first `;` or block, or else where the brackets around it close.
        let mut depth = 0;
        let length = code[start..].find(|character| {
            depth += i32::from("([{".contains(character)) - i32::from(")]}".contains(character));
            depth < 0 || (depth == 0 && ";}".contains(character))
        });
        code = &code[start + length.unwrap() + 1..];
    }
    kept + code
}

/// The modules and items that a file names with `crate::` or `super::`, each as its path from the root.
fn imports(file: &File, start_of_path: &Regex) -> Vec<Vec<String>> {
    let mut paths = Vec::new();
    for start in start_of_path.find_iter(&file.code) {
        let rest = &file.code[start.start()..];
        // `prefixes` has the path in front of each open brace. `path` is the path that is being read.
        let (mut prefixes, mut path, mut word) = (Vec::new(), file.module.clone(), String::new());
        for character in rest.chars() {
            if character.is_alphanumeric() || character == '_' {
                word.push(character);
                continue;
            }
            match std::mem::take(&mut word).as_str() {
                "crate" => path.clear(),
                "super" => drop(path.pop()),
                "" | "self" => {}
                name => {
                    path.push(name.to_owned());
                    paths.extend((character != ':').then(|| path.clone()));
                }
            }
            match character {
                ':' => {}
                '{' => prefixes.push(path.clone()),
                _ if prefixes.is_empty() => break,
                ',' => path.clone_from(prefixes.last().unwrap()),
                '}' => drop(prefixes.pop()),
                _ => {}
            }
        }
        paths.push(path);
    }
    paths
}

/// The part of the crate that a path is in: a top-level module, or a direct child of `sources` or `sinks`.
fn part_of(path: &[String], files: &[File]) -> String {
    let is_divided = path.len() > 1 && ["sources", "sinks"].contains(&path[0].as_str());
    let is_module = is_divided && files.iter().any(|file| file.module == path[..2]);
    path[..if is_module { 2 } else { path.len().min(1) }].join("/")
}

/// Maps each pair of an importing and an imported part to one module that has such an import.
fn imports_between_parts(files: &[File]) -> BTreeMap<(String, String), String> {
    let start_of_path = Regex::new(r"\b(crate::|(super::)+)").unwrap();
    let mut found = BTreeMap::new();
    for file in files.iter().filter(|file| !file.module.is_empty()) {
        let own = part_of(&file.module, files);
        for path in imports(file, &start_of_path) {
            let other = part_of(&path, files);
            if other != own && !other.is_empty() {
                found.insert((own.clone(), other), file.module.join("::"));
            }
        }
    }
    found
}

fn may_import(user: &str, used: &str, connectors: &BTreeSet<String>) -> bool {
    let top = |part: &str| part.split('/').next().unwrap().to_owned();
    if top(user) == top(used) {
        // Only the parent module, which lists the connectors, may import a connector. Connectors share code through
        // sibling modules that are not connectors.
        return !user.contains('/') || (used.contains('/') && !connectors.contains(used));
    }
    let place_in = |list: &[&str], part: &str| list.iter().position(|name| *name == top(part));
    if let Some(place) = place_in(BASICS, user) {
        return place_in(BASICS, used).is_some_and(|other| other < place);
    } else if let Some(place) = place_in(APPLICATIONS, user) {
        return place_in(APPLICATIONS, used).is_none_or(|other| other < place);
    }
    let layer = |name: &str| LAYERS.iter().find(|(layer, _)| *layer == name);
    let (_, allowed) =
        layer(user).or(layer(&top(user))).unwrap_or_else(|| panic!("give `{user}` a place in this test"));
    BASICS.contains(&used) || allowed.contains(&used)
}

#[test]
fn every_import_is_allowed() {
    let files = read_crate();
    let descriptor = Regex::new(r"static \w+: (Source|Sink)Descriptor =").unwrap();
    let with_descriptor = files.iter().filter(|file| descriptor.is_match(&file.code));
    let connectors = BTreeSet::from_iter(with_descriptor.map(|file| part_of(&file.module, &files)));
    assert!(connectors.contains("sources/mysql") && connectors.contains("sinks/lake"), "{connectors:?}");

    let mut imports = imports_between_parts(&files);
    assert!(imports.contains_key(&("pipeline".into(), "connector".into())), "{imports:?}");
    imports.retain(|(user, used), _| !may_import(user, used, &connectors));
    assert!(imports.is_empty(), "these imports are not allowed: {imports:#?}");
}

#[test]
fn no_import_leads_back_to_its_own_part() {
    let mut imports = imports_between_parts(&read_crate());
    // An import is not part of a cycle if nothing imports the importing part, or if the imported part imports nothing.
    loop {
        let (users, used): (BTreeSet<_>, BTreeSet<_>) = imports.keys().cloned().unzip();
        let before = imports.len();
        imports.retain(|(from, to), _| used.contains(from) && users.contains(to));
        if imports.len() == before {
            break;
        }
    }
    assert!(imports.is_empty(), "these imports form cycles: {imports:#?}");
}

#[test]
fn no_type_has_its_methods_in_many_files() {
    let files = read_crate();
    let definition = Regex::new(r"\b(?:struct|enum|trait) (\w+)").unwrap();
    let inherent_impl = Regex::new(r"(?m)^impl(?:<[^{]*?>)? (?:dyn )?(?:\w+::)*(\w+)([^{]*)\{").unwrap();
    let mut definers: BTreeMap<&str, Vec<&File>> = BTreeMap::new();
    for file in &files {
        for found in definition.captures_iter(&file.code) {
            definers.entry(found.get(1).unwrap().as_str()).or_default().push(file);
        }
    }

    let mut impl_modules: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for file in &files {
        for found in inherent_impl.captures_iter(&file.code) {
            if found[2].split_whitespace().any(|word| word == "for") {
                continue;
            }
            // If several types share a name, assume that the `impl` block belongs to the one in the nearest module.
            let shared = |other: &&&File| other.module.iter().zip(&file.module).take_while(|(a, b)| a == b).count();
            let nearest = definers.get(&found[1]).and_then(|definers| definers.iter().max_by_key(shared));
            let name = format!("{}::{}", nearest.map_or(String::new(), |file| file.module.join("::")), &found[1]);
            impl_modules.entry(name).or_default().insert(file.module.join("::"));
        }
    }
    assert!(impl_modules.contains_key("storage::Folder"), "{impl_modules:?}");
    impl_modules.retain(|_, modules| modules.len() > MOST_FILES_FOR_A_TYPE);
    assert!(impl_modules.is_empty(), "split these types into parts that own their fields: {impl_modules:#?}");
}
