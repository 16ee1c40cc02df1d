//! Mistakes in a pipeline file, the encodings that editors save it in, and the commands that inspect it without running
//! it.

use std::fs;

use serde_json::Value;

use crate::support::{Database, Lake, PipelineFixture};

fn piped() -> PipelineFixture {
    PipelineFixture::new(Database::postgres(), "CREATE TABLE t (id int PRIMARY KEY, amount numeric(6, 2), day date);")
}

fn assert_nothing_written(fixture: &PipelineFixture) {
    assert_eq!(fs::read_dir(&fixture.lake.warehouse).into_iter().flatten().count(), 0);
    let made = "SELECT (SELECT count(*) FROM pg_publication) + count(*) FROM pg_replication_slots WHERE database = current_database()";
    assert_eq!(fixture.database.execute(made), "0");
}

#[test]
fn a_mistake_is_shown_with_its_line_and_the_nearest_name_before_anything_is_written() {
    let fixture = piped();
    let rule = "transform:\n  - source-table: DB.t\n    ";
    for (rest, cause, remedy) in [
        ("  tabels: a.b".to_owned(), "line 7: the source key `tabels`", "`tables`"),
        ("transfrom:".into(), "line 7: the block `transfrom`", "`transform`"),
        (format!("{rule}projektion: id"), "line 9: the transform key `projektion`", "`projection`"),
        (format!("{rule}projection: id, amuont"), "line 9: `projection` for public.t", "`amount`"),
        (format!("{rule}projection: amount"), "leaves out `id`", "primary-keys"),
        (format!("{rule}projection: id, UPER(day) AS d"), "line 9: `projection`", "UPPER"),
        (format!("{rule}filter: amount >"), "line 9: `filter`", ""),
        (format!("{rule}filter: amount + 1"), "not true or false", "compare"),
        (format!("{rule}partition-keys: dya"), "line 9: `partition-keys`", "`day`"),
        (format!("{rule}table-options: bukcet=2"), "line 9: `table-options`", "`bucket`"),
        ("route:\n  - {source-table: DB.t, sink-table: a.$1}".into(), "line 8: `sink-table`: `a.$1`", "correct"),
        (
            "pipeline:\n  user-defined-function:\n    - name: f".into(),
            "line 8: `user-defined-function` is not",
            "remove",
        ),
        ("pipeline:\n  local-time-zone: Mars/Base".into(), "line 8: `local-time-zone`", "correct"),
        ("pipeline:\n\tname: x".into(), "line 8", "indent with spaces"),
    ] {
        fixture.write_pipeline(&rest).try_run(&[]).assert_failure(2, cause, remedy);
    }
    assert_nothing_written(&fixture);
}

#[test]
fn a_dry_run_shows_the_tables_however_the_file_was_saved() {
    let fixture = piped();
    fixture.write_pipeline(
        "transform:
  - source-table: DB.t
    projection: >-
      id,
      amount * 2 AS größe
route:
  - source-table: DB.t
    sink-table: ods.t
  - source-table: DB.typo
    sink-table: ods.t",
    );
    let path = fixture.lake.folder.path().join("p.yaml");
    let text = fs::read_to_string(&path).unwrap();
    let wide = |order: fn(u16) -> [u8; 2]| Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(order));
    let narrow =
        [format!("\u{feff}{text}"), text.replace('\n', "\r\n"), text.replace(": ", ":\t").replace(":\n", ":  \n")];
    for bytes in narrow.map(String::into_bytes).into_iter().chain([wide(u16::to_le_bytes), wide(u16::to_be_bytes)]) {
        fs::write(&path, bytes).unwrap();
        let outcome = fixture.try_run(&["--dry-run"]).assert_success();
        assert_eq!(outcome.stdout, "public.t -> ods.t\n  id     INT\n  größe  DECIMAL(16, 2)\n  primary key (id)\n");
        assert!(outcome.stderr.contains("line 15: `public.typo` matches none"), "{}", outcome.stderr);
    }
    fs::write(&path, Vec::from_iter(text.chars().map(|character| character as u8))).unwrap();
    fixture.try_run(&[]).assert_failure(2, "it is not UTF-8 in line 11", "saved as UTF-8");
    assert_nothing_written(&fixture);
}

#[test]
fn a_file_for_paimons_rest_catalog_is_refused_for_its_metastore() {
    let lake = Lake::new();
    lake.write(
        "p.yaml",
        "source: {type: file, path: x}
sink:
  type: paimon
  catalog.properties.metastore: rest
  catalog.properties.warehouse: sales
  catalog.properties.token.provider: dlf",
    );
    lake.run(&["run", "p.yaml"]).assert_failure(2, "`metastore: rest`", "remove");
}

/// The keys that the JSON Schema offers for each type of a block.
fn offered(schema: &Value, block: &str) -> Vec<(String, Value)> {
    let cases = schema["properties"][block]["allOf"].as_array().unwrap().iter();
    cases
        .map(|case| (case["then"]["properties"]["type"]["const"].as_str().unwrap().into(), case["then"].clone()))
        .collect()
}

#[test]
fn the_parser_takes_every_key_that_the_json_schema_offers() {
    let lake = Lake::new();
    let schema: Value = serde_json::from_str(&lake.run(&["schema"]).assert_success().stdout).unwrap();
    let mut tried = 0;
    for (block, other) in [("source", "sink: {type: values}"), ("sink", "source: {type: file, path: x}")] {
        for (kind, keys) in offered(&schema, block) {
            let mut needed =
                Vec::from_iter(keys["required"].as_array().unwrap().iter().map(|name| name.as_str().unwrap()));
            needed.extend(
                ["hostname", "database", "topic"].into_iter().filter(|name| keys["properties"].get(name).is_some()),
            );
            for (key, about) in keys["properties"].as_object().unwrap().iter().filter(|(key, _)| *key != "type") {
                let given = needed.iter().filter(|name| *name != key).map(|name| format!("  {name}: x\n"));
                let value = about["examples"][0].as_str().unwrap_or("1");
                let yaml = format!("{block}:\n  type: {kind}\n{}  {key}: {value}\n{other}\n", String::from_iter(given));
                // The last key to be read is wrong, so that nothing runs.
                lake.write("p.yaml", &format!("{yaml}pipeline: {{on-edit: never}}"));
                let outcome = lake.run(&["run", "p.yaml"]);
                assert!(outcome.code == Some(2) && !outcome.stderr.contains("is unknown"), "{yaml}{}", outcome.stderr);
                tried += usize::from(outcome.stderr.contains("`on-edit`"));
            }
        }
    }
    assert!(tried > 150, "only {tried} files were read to their end");
}

#[test]
fn the_reference_page_is_what_the_binary_prints() {
    let printed = Lake::new().run(&["schema", "--markdown"]).assert_success().stdout;
    let stored = std::fs::read_to_string("docs/reference.md").unwrap();
    assert!(stored == printed, "run `inlet schema --markdown > docs/reference.md`");
}
