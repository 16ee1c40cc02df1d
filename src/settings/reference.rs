//! Renders the catalog of keys as a JSON Schema for editors, and as the Markdown reference page.

use serde_json::{Map, Value, json};

use super::keys::{Key, KeyCatalog, Keys, Treatment};
use super::{BLOCKS, LISTS};

pub fn json_schema(catalog: &KeyCatalog) -> Value {
    let block = |name: &'static str| match catalog.types_of(name) {
        _ if LISTS.contains(&name) => json!({"type": ["array", "null"], "items": object(catalog, name, "")}),
        types if types.is_empty() => object(catalog, name, ""),
        types => {
            let case =
                |kind| json!({"if": {"properties": {"type": {"const": kind}}}, "then": object(catalog, name, kind)});
            let cases = Vec::from_iter(types.iter().copied().map(case));
            json!({"type": "object", "required": ["type"], "properties": {"type": {"enum": types}}, "allOf": cases})
        }
    };
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "An inlet pipeline",
        "type": "object",
        "required": ["source", "sink"],
        "properties": Map::from_iter(BLOCKS.map(|name| (name.to_owned(), block(name)))),
        "additionalProperties": false,
    })
}

fn object(catalog: &KeyCatalog, block: &str, kind: &str) -> Value {
    let (mut named, mut prefixed, mut required) = (Map::new(), Map::new(), Vec::new());
    named.extend((!kind.is_empty()).then(|| ("type".to_owned(), json!({"const": kind}))));
    for key in catalog.keys_of(block, kind).filter(|key| key.treatment != Treatment::Refused) {
        match key.prefix() {
            Some(prefix) => prefixed.insert(format!("^{}", prefix.replace('.', "\\.")), value(&key)),
            None => named.insert(key.name.into(), value(&key)),
        };
        required.extend((key.treatment == Treatment::Required).then_some(key.name));
    }
    json!({
        "type": ["object", "null"],
        "properties": named,
        "patternProperties": prefixed,
        "required": required,
        "additionalProperties": false,
    })
}

/// The schema of one key's value. Its possible values are listed as examples rather than as an enum, because a value
/// may be in any letter case or come from an environment variable.
fn value(key: &Key) -> Value {
    let mut types = vec!["string", "number", "boolean", "null"];
    types.extend(Key::takes_list(key.name).then_some("array"));
    let description = match (key.treatment, key.default) {
        (Treatment::Ignored, _) => format!("Has no effect. {}", key.meaning),
        (_, "") => key.meaning.to_owned(),
        (_, default) => format!("{}. Default: {default}", key.meaning),
    };
    let mut schema = json!({"description": description, "type": types});
    if !key.words.is_empty() {
        schema["examples"] = json!(key.words);
    }
    schema
}

pub fn reference_page(catalog: &KeyCatalog) -> String {
    let mut page = String::from(
        "# The keys of a pipeline file\n\n`inlet schema --markdown` prints this page. [pipelines.md](pipelines.md) \
         explains the file.\nA key that is *ignored* is accepted with a notice, and one that is *refused* is an error.\n",
    );
    for block in BLOCKS {
        for set in sets_in_order(catalog, block) {
            let users = catalog.variants_of(block).filter(|variant| variant.sets.contains(&set));
            let types = Vec::from_iter(users.map(|variant| variant.kind)).join(", ");
            let suffix = if types.is_empty() { types } else { format!(": {types}") };
            page += &format!("\n## `{block}`{suffix}\n\n| Key | Default | |\n|---|---|---|\n");
            page.extend(set.iter().map(|key| row(&key)));
        }
    }
    page
}

/// Lists each set of keys that the block's types use, once. The order is consistent with every type's own list of sets.
fn sets_in_order(catalog: &KeyCatalog, block: &str) -> Vec<Keys> {
    let mut lists = Vec::from_iter(catalog.variants_of(block).map(|variant| variant.sets.clone()));
    let mut ordered = Vec::new();
    loop {
        let mut heads = lists.iter().filter_map(|list| list.first().copied());
        let follows_another = |set: &Keys| lists.iter().any(|list| list.iter().skip(1).any(|later| later == set));
        let Some(next) = heads.clone().find(|set| !follows_another(set)).or(heads.next()) else { return ordered };
        lists.iter_mut().for_each(|list| list.retain(|set| *set != next));
        ordered.push(next);
    }
}

fn row(key: &Key) -> String {
    let default = match key.treatment {
        Treatment::Required => "*required*",
        Treatment::Ignored => "*ignored*",
        Treatment::Refused => "*refused*",
        Treatment::Optional => key.default,
    };
    let words = if key.words.len() < 2 { String::new() } else { format!(": `{}`", key.words.join("`, `")) };
    format!("| `{}` | {default} | {}{words} |\n", key.name, key.meaning)
}
