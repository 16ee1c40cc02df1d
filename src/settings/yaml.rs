//! Parses and prints pipeline files. Every value stays text, so YAML does not turn `007`, `no` or `1.10` into a number
//! or a boolean.

use std::collections::HashMap;

use saphyr_parser::{Event, Parser, ScalarStyle};

use super::keys::{Key, KeyCatalog, KeyStatus};
use super::{BLOCKS, Block, LIST_BLOCKS, Setting};
use crate::error::{Error, Result, closest_match};

const FILE_LAYOUT_HELP: &str = "the blocks source, sink and pipeline have `key: value` lines, and transform, check and route \
    are lists of such, each item starting with `- `";

/// Parses a pipeline file into its blocks. `lookup_variable` looks up the value of a `${NAME}`.
pub fn parse_yaml(
    file: &str,
    text: &str,
    catalog: &KeyCatalog,
    lookup_variable: &dyn Fn(&str) -> Option<String>,
) -> Result<Vec<Block>> {
    let mut events = Vec::new();
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| {
            // The YAML parser reports a tab at the value before it, so this searches forward for the line with the tab.
            let from_there = (1..).zip(text.lines()).skip(error.marker().line().saturating_sub(1));
            let tab = from_there
                .filter(|_| error.info().contains("tab"))
                .find(|(_, line)| line.trim_start_matches(' ').starts_with('\t'));
            let line = tab.map_or(error.marker().line(), |(number, _)| number);
            // If a no-break space follows the `:` of a line, the YAML parser reports the error at the next line.
            let mut near = (1..).zip(text.lines()).skip(line.saturating_sub(2)).take(2);
            if let Some((line, _)) = near.find(|(_, text)| text.contains('\u{a0}')) {
                return Error::usage(format!(
                    "{file}, line {line}: a no-break space, as text from a web page has them"
                ))
                .help("replace it with a plain space");
            }
            let quoted_line =
                text.lines().nth(line.saturating_sub(1)).map(|line| excerpt(line, catalog)).unwrap_or_default();
            Error::usage(format!("{file}, line {line}: {}{quoted_line}", error.info()))
                .help("correct the YAML; indent with spaces, and quote values that hold `: ` or start with a symbol")
        })?;
        if !matches!(event, Event::StreamStart | Event::StreamEnd | Event::DocumentStart(..) | Event::DocumentEnd) {
            events.push((event, format!("{file}, line {}", span.start.line())));
        }
    }
    let mut reader = Reader { events: events.into_iter(), anchors: HashMap::new(), catalog, lookup_variable };
    if !matches!(reader.events.next(), Some((Event::MappingStart(..), _))) {
        return Err(Error::usage(format!("{file} holds no pipeline")).help(FILE_LAYOUT_HELP));
    }
    let (mut blocks, mut names) = (Vec::new(), Vec::new());
    while let Some((name, location)) = reader.read_key()? {
        if names.contains(&name) {
            return Err(Error::usage(format!("{location}: `{name}` appears twice")).help("join the two blocks"));
        } else if !BLOCKS.contains(&name.as_str()) {
            let help =
                closest_match(&name, BLOCKS).map_or(FILE_LAYOUT_HELP.into(), |name| format!("did you mean `{name}`?"));
            return Err(Error::usage(format!("{location}: the block `{name}` is unknown")).help(help));
        }
        blocks.extend(reader.read_blocks(&name, location)?);
        names.push(name);
    }
    match reader.events.find(|(event, _)| !matches!(event, Event::Scalar(text, ..) if is_null(text))) {
        Some((_, location)) => {
            Err(Error::usage(format!("{location}: a second YAML document")).help("keep one pipeline in a file"))
        }
        None => Ok(blocks),
    }
}

/// Quotes a line of the file for an error message. The value is left out if it could be a secret.
fn excerpt(line: &str, catalog: &KeyCatalog) -> String {
    let is_plain = |key: &str| (key == "type" || catalog.has_key(key)) && !holds_secret(key, None);
    match line.trim().split_once(':') {
        Some((key, _)) if is_plain(key.trim_start_matches("- ")) => format!(", in `{}`", line.trim()),
        Some((key, _)) => format!(", in `{key}: …`"),
        None => String::new(),
    }
}

fn is_null(plain: &str) -> bool {
    matches!(plain, "" | "~" | "null")
}

struct Reader<'a> {
    events: std::vec::IntoIter<(Event<'a>, String)>,
    anchors: HashMap<usize, String>,
    catalog: &'a KeyCatalog,
    lookup_variable: &'a dyn Fn(&str) -> Option<String>,
}

impl Reader<'_> {
    /// Reads the next key and its location in the file. Returns `None` at the end of the mapping.
    fn read_key(&mut self) -> Result<Option<(String, String)>> {
        match self.events.next() {
            Some((Event::Scalar(key, ..), location)) => Ok(Some((key.into_owned(), location))),
            Some((Event::MappingEnd, _)) | None => Ok(None),
            Some((_, location)) => {
                Err(Error::usage(format!("{location}: a key must be plain text")).help(FILE_LAYOUT_HELP))
            }
        }
    }

    /// Reads the value of a top-level key: a single block, or one block for each rule of a list.
    fn read_blocks(&mut self, name: &str, location: String) -> Result<Vec<Block>> {
        let is_list = LIST_BLOCKS.contains(&name);
        let wrong_shape = |location: &str| {
            let shape = if is_list { "a list of rules" } else { "a block of keys" };
            Error::usage(format!("{location}: `{name}` must be {shape}")).help(FILE_LAYOUT_HELP)
        };
        match self.events.next() {
            Some((Event::Scalar(text, ..), _)) if is_null(&text) => return Ok(Vec::new()),
            Some((Event::MappingStart(..), _)) if !is_list => return Ok(vec![self.read_block(name, location)?]),
            Some((Event::SequenceStart(..), _)) if is_list => {}
            _ => return Err(wrong_shape(&location)),
        }
        let mut rules = Vec::new();
        loop {
            match self.events.next() {
                Some((Event::MappingStart(..), location)) => rules.push(self.read_block(name, location)?),
                Some((Event::SequenceEnd, _)) | None => return Ok(rules),
                Some((_, location)) => return Err(wrong_shape(&location)),
            }
        }
    }

    fn read_block(&mut self, name: &str, location: String) -> Result<Block> {
        let mut block = Block::new(name);
        block.location = Some(location);
        while let Some((key, location)) = self.read_key()? {
            let key_error = |cause: &str| Error::usage(format!("{location}: `{key}` {cause}"));
            if block.settings.iter().any(|setting| setting.key == key) {
                return Err(key_error("appears twice").help("remove one"));
            }
            if name == "pipeline" && key == "flink-conf" && self.skip_mapping_start() {
                self.read_nested_keys(key, &mut block)?;
                continue;
            }
            let value = self.read_value(Key::takes_list(&key)).map_err(|error| error.with_context(&location))?;
            let Some(value) = value else {
                return Err(
                    match self.catalog.find(name, "", &key).filter(|known| known.status == KeyStatus::Refused) {
                        Some(refused) => {
                            key_error(&format!("is not supported. {}", refused.description)).help("remove it")
                        }
                        None => {
                            key_error("takes a single value").help("write nested keys with dots, and lists with commas")
                        }
                    },
                );
            };
            block.settings.push(Setting { key, value, location: Some(location) });
        }
        Ok(block)
    }

    fn skip_mapping_start(&mut self) -> bool {
        matches!(self.events.as_slice().first(), Some((Event::MappingStart(..), _))) && self.events.next().is_some()
    }

    /// Reads the rest of a mapping that is nested to any depth, as Flink's configuration may be. The keys of the levels
    /// are joined with dots.
    fn read_nested_keys(&mut self, outermost: String, block: &mut Block) -> Result<()> {
        let mut levels = vec![outermost];
        while !levels.is_empty() {
            let Some((key, location)) = self.read_key()? else {
                levels.pop();
                continue;
            };
            if self.skip_mapping_start() {
                levels.push(key);
                continue;
            }
            let key = format!("{}.{key}", levels.join("."));
            let key_error = |cause: &str| Error::usage(format!("{location}: `{key}` {cause}"));
            if block.peek(&key).is_some() {
                return Err(key_error("appears twice").help("remove one"));
            }
            let value = self.read_value(true).map_err(|error| error.with_context(&location))?;
            let value = value.ok_or_else(|| key_error("takes a single value").help("write a list with commas"))?;
            block.settings.push(Setting { key, value, location: Some(location) });
        }
        Ok(())
    }

    /// Reads a value as text, and joins the items of a list with commas. Returns `None` if the value is a mapping, or a
    /// list where none is allowed.
    fn read_value(&mut self, may_be_list: bool) -> Result<Option<String>> {
        Ok(match self.events.next().map(|(event, _)| event) {
            Some(Event::Scalar(text, style, anchor, _)) => {
                let text = if style == ScalarStyle::Plain && is_null(&text) { "" } else { &text };
                let value = expand_variables(text, self.lookup_variable)?;
                self.anchors.insert(anchor, value.clone());
                Some(value)
            }
            Some(Event::Alias(anchor)) => self.anchors.get(&anchor).cloned(),
            Some(Event::SequenceStart(..)) if may_be_list => {
                let mut items = Vec::new();
                while !matches!(self.events.as_slice().first(), Some((Event::SequenceEnd, _))) {
                    let Some(item) = self.read_value(false)? else { return Ok(None) };
                    items.push(item);
                }
                self.events.next();
                Some(items.join(","))
            }
            _ => None,
        })
    }
}

/// Replaces `${NAME}` and `${NAME:-default}`. `$${` stands for `${` itself.
fn expand_variables(text: &str, variable: &dyn Fn(&str) -> Option<String>) -> Result<String> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once("${") {
        expanded.push_str(before);
        rest = after;
        if before.ends_with('$') {
            expanded.push('{');
            continue;
        }
        let unclosed = || Error::usage("a `${` is not closed").help("write `$${` for the characters themselves");
        let (inside, after) = rest.split_once('}').ok_or_else(unclosed)?;
        let (name, default) = inside.split_once(":-").map_or((inside, None), |(name, default)| (name, Some(default)));
        let unset =
            || Error::usage(format!("the environment variable {name} is not set")).help(format!("export {name}=…"));
        expanded.push_str(&variable(name).or(default.map(String::from)).ok_or_else(unset)?);
        rest = after;
    }
    Ok(expanded + rest)
}

/// Renders these blocks as a pipeline file. The password is replaced by `${password_variable}`, and any other secret by
/// a variable that is named after its key.
pub fn render_yaml(blocks: &[Block], password_variable: &str) -> String {
    let rendered = blocks.iter().map(|block| {
        let lines = block.settings.iter().map(|setting| match setting.key.as_str() {
            key @ ("password" | "token") => format!("  {key}: ${{{password_variable}}}\n"),
            key if holds_secret(key, Some(&setting.value)) => {
                let variable = key.trim_start_matches("properties.").to_ascii_uppercase().replace(['.', '-'], "_");
                format!("  {}: ${{{variable}}}\n", render_scalar(key))
            }
            key => format!("  {}: {}\n", render_scalar(key), render_scalar(&setting.value.replace("${", "$${"))),
        });
        format!("{}:\n{}", block.name, String::from_iter(lines))
    });
    Vec::from_iter(rendered).join("\n")
}

/// Whether a setting may hold a secret. Client libraries have their own keys for secrets, and a URL or a list of
/// options can contain one too. `value` is `None` if the line could not be parsed, so that only the key is known.
fn holds_secret(key: &str, value: Option<&str>) -> bool {
    const SECRET_KEYS: [&str; 9] =
        ["password", "secret", "passphrase", "credential", "token", "hash-key", "_key", "key.pem", ".config"];
    let ends_in = |text: &str, ends: &[&str]| ends.iter().any(|end| text.to_ascii_lowercase().ends_with(end));
    let has_secret_option =
        |text: &str| text.split(['?', '&', '=', ':']).any(|name| ends_in(name, &["password", "secret", "token"]));
    match key {
        "connection.options" => value.is_none_or(has_secret_option),
        "password-command" | "catalogs" => value.is_none(),
        _ if key.starts_with("table.") => false,
        _ if key.starts_with("catalog.properties.") || key.starts_with("flink-conf") => !key.ends_with(".warehouse"),
        _ if key.ends_with("url") || key == "copy-from" => {
            value.is_none_or(|url| url.contains('@') || has_secret_option(url))
        }
        _ => ends_in(key, &SECRET_KEYS),
    }
}

fn render_scalar(text: &str) -> String {
    let harmless = |c: char| c.is_ascii_alphanumeric() || "._/".contains(c);
    let plain = text.starts_with(harmless)
        && text.ends_with(harmless)
        && text.chars().all(|c| harmless(c) || "-:,".contains(c));
    // A JSON string is a YAML string.
    if plain && !is_null(text) { text.to_owned() } else { serde_json::Value::from(text).to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_neither_printed_nor_quoted() {
        let catalog = crate::registry::REGISTRY.key_catalog();
        for (key, value) in [
            ("password", "sesame"),
            ("hash-key", "sesame"),
            ("listen.token", "sesame"),
            ("copy-from", "postgres://me:sesame@replica"),
            ("copy-from", "postgres://replica?password=sesame"),
            ("catalog.properties.credential", "me:sesame"),
            ("catalog.properties.uri", "http://me:sesame@catalog"),
            ("connection.options", "tlsCertificateKeyFilePassword=sesame"),
        ] {
            let mut block = Block::new("source");
            block.set(key, value);
            assert!(!render_yaml(&[block], "PASSWORD").contains("sesame"), "{key}");
            assert_eq!(excerpt(&format!("{key}: {value}"), &catalog), format!(", in `{key}: …`"));
        }
    }

    fn parse(text: &str) -> Result<Vec<Block>> {
        parse_yaml("p.yaml", text, &crate::registry::REGISTRY.key_catalog(), &|name| {
            (name == "SET").then(|| "a: #b".into())
        })
    }

    #[test]
    fn any_value_survives_printing_and_parsing() {
        let values = ["007", "null", "-", "*_log", "a: b # c", "${SET}", "$${x", "é\n\"", "", "s3://a/b", "x:"];
        let mut block = Block::new("source");
        values.iter().for_each(|value| block.set(format!("key {value}"), *value));
        block.set("password", "secret");
        let text = render_yaml(&[block], "SET");
        assert!(!text.contains("secret"));
        let parsed: Vec<String> =
            parse(&text).unwrap().remove(0).settings.into_iter().map(|setting| setting.value).collect();
        assert_eq!(parsed, [&values[..], &["a: #b"]].concat());
    }

    #[test]
    fn flinks_configuration_may_be_nested() {
        let text = "pipeline:\n  flink-conf:\n    a.b: 1\n    a:\n      c: {d: [x, y]}\n    e: 2\n  name: n\n";
        let settings = parse(text).unwrap().remove(0).settings.into_iter();
        assert_eq!(
            Vec::from_iter(settings.map(|setting| format!("{}={}", setting.key, setting.value))),
            ["flink-conf.a.b=1", "flink-conf.a.c.d=x,y", "flink-conf.e=2", "name=n"]
        );
    }

    #[test]
    fn errors_name_their_line() {
        for (text, expected) in [
            ("source:\n  a: 1\n  a: 2\n", "line 3: `a` appears twice"),
            ("source:\n  a: ${UNSET}\n", "line 2: the environment variable UNSET"),
            ("source:\n  a: [1]\n", "line 2: `a` takes a single value"),
            ("source:\n  a: 1\nroute:\n  b: 2\n", "line 3: `route` must be a list"),
            ("source:\n  tables: *.a\n", "in `tables: *.a`"),
            ("source:\n  password: *hidden\n", "in `password: …`"),
            ("pipeline:\n  model:\n    - a: b\n", "line 2: `model` is not supported"),
            ("source:\n  a: 1\n---\nsink:\n  a: 1\n", "line 4: a second YAML document"),
            ("source:\n  a:\u{a0}1\n  b: 2\n", "line 2: a no-break space"),
            ("# nothing\n", "holds no pipeline"),
        ] {
            let message = parse(text).err().unwrap().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
