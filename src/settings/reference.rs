//! Renders the catalog of keys as a JSON Schema for editors, and as the Markdown reference page.

use serde_json::{Map, Value, json};

use super::keys::{Key, KeyCatalog, KeySet, KeyStatus};
use super::{BLOCKS, LIST_BLOCKS};

pub fn json_schema(catalog: &KeyCatalog) -> Value {
    let block = |name: &'static str| match catalog.types_of(name) {
        _ if LIST_BLOCKS.contains(&name) => {
            json!({"type": ["array", "null"], "items": block_schema(catalog, name, "")})
        }
        types if types.is_empty() => block_schema(catalog, name, ""),
        types => {
            let case = |kind| json!({"if": {"properties": {"type": {"const": kind}}}, "then": block_schema(catalog, name, kind)});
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

/// The schema of one block. `kind` is the value of the block's key `type`, or empty if the block has no such key.
fn block_schema(catalog: &KeyCatalog, block: &str, kind: &str) -> Value {
    let (mut named, mut prefixed, mut required) = (Map::new(), Map::new(), Vec::new());
    named.extend((!kind.is_empty()).then(|| ("type".to_owned(), json!({"const": kind}))));
    for key in catalog.keys_of(block, kind).filter(|key| key.status != KeyStatus::Refused) {
        match key.prefix() {
            Some(prefix) => prefixed.insert(format!("^{}", prefix.replace('.', "\\.")), value_schema(&key)),
            None => named.insert(key.name.into(), value_schema(&key)),
        };
        required.extend((key.status == KeyStatus::Required).then_some(key.name));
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
fn value_schema(key: &Key) -> Value {
    let mut types = vec!["string", "number", "boolean", "null"];
    types.extend(Key::takes_list(key.name).then_some("array"));
    types.extend((key.name == "flink-conf").then_some("object"));
    let description = match (key.status, key.default) {
        (KeyStatus::Ignored, _) => format!("Has no effect. {}", key.description),
        (_, "") => key.description.to_owned(),
        (_, default) => format!("{}. Default: {default}", key.description),
    };
    let mut schema = json!({"description": description, "type": types});
    if !key.allowed_values.is_empty() {
        schema["examples"] = json!(key.allowed_values);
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
            let users = catalog.variants_of(block).filter(|variant| variant.key_sets.contains(&set));
            let types = Vec::from_iter(users.map(|variant| variant.type_name)).join(", ");
            let suffix = if types.is_empty() { types } else { format!(": {types}") };
            page += &format!("\n## `{block}`{suffix}\n\n| Key | Default | |\n|---|---|---|\n");
            page.extend(set.iter().map(|key| markdown_row(&key)));
        }
    }
    page
}

/// Lists each set of keys that the block's types use, once. The order is consistent with every type's own list of sets.
fn sets_in_order(catalog: &KeyCatalog, block: &str) -> Vec<KeySet> {
    let mut lists = Vec::from_iter(catalog.variants_of(block).map(|variant| variant.key_sets.clone()));
    let mut ordered = Vec::new();
    loop {
        let mut heads = lists.iter().filter_map(|list| list.first().copied());
        let follows_another = |set: &KeySet| lists.iter().any(|list| list.iter().skip(1).any(|later| later == set));
        let Some(next) = heads.clone().find(|set| !follows_another(set)).or(heads.next()) else { return ordered };
        lists.iter_mut().for_each(|list| list.retain(|set| *set != next));
        ordered.push(next);
    }
}

fn markdown_row(key: &Key) -> String {
    let default = match key.status {
        KeyStatus::Required => "*required*",
        KeyStatus::Ignored => "*ignored*",
        KeyStatus::Refused => "*refused*",
        KeyStatus::Optional => key.default,
    };
    let words =
        if key.allowed_values.len() < 2 { String::new() } else { format!(": `{}`", key.allowed_values.join("`, `")) };
    format!("| `{}` | {default} | {}{words} |\n", key.name, key.description)
}
