//! A table's tags are tags of its Iceberg view, for as long as they exist.

use std::fs;

use serde_json::{Value, json};

use crate::changes::{event, upsert};
use crate::support::ViewReader::{self, *};
use crate::support::{Database, Lake, Reader, as_readers, assert_mirrors};

/// The sorted rows of `database.table`, or of `database.table@tag`.
pub fn rows_at_tag(lake: &Lake, reader: ViewReader, table: &str) -> Value {
    let (database, table) = table.split_once('.').unwrap();
    let mut rows = Reader::View(reader).read(lake, database, &[(table, None)]).remove(0);
    rows.sort_by_key(Value::to_string);
    rows.into()
}

/// The path and the contents of the view's newest metadata file.
pub fn iceberg_metadata(lake: &Lake, table: &str) -> (String, Value) {
    let folder = lake.table_folder(table).join("metadata");
    let version = fs::read_to_string(folder.join("version-hint.text")).unwrap();
    let path = folder.join(format!("v{version}.metadata.json"));
    (path.display().to_string(), serde_json::from_slice(&fs::read(path).unwrap()).unwrap())
}

/// The names of the view's tags, and the number of subfolders that hold the files of tags.
fn shown_tags(lake: &Lake, table: &str) -> (String, usize) {
    let (_, metadata) = iceberg_metadata(lake, table);
    let refs = metadata["refs"].as_object().unwrap().iter();
    let mut names = Vec::from_iter(refs.filter(|(_, it)| it["type"] == "tag").map(|(name, _)| name.as_str()));
    names.sort_unstable();
    (names.join(" "), lake.file_names(table, "metadata").iter().filter(|name| name.starts_with("tag-")).count())
}

#[test]
fn a_tag_outlives_changes_expiry_and_a_new_format_version() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let after = |sql: &str, flags: &[&str]| {
        database.execute(sql);
        lake.sync(&database.url(), &[&["--views=iceberg", "--set=partition=region"], flags].concat());
    };
    after(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT, region TEXT); INSERT INTO t VALUES (1, 0, 'a'), (2, 0, 'a'), (3, 0, 'b');",
        &[],
    );
    after("DELETE FROM t WHERE id = 2", &[]);
    lake.table_command("tag first");
    lake.table_command("tag same");
    let first = json!([["1", "0", "a"], ["3", "0", "b"]]);
    assert_eq!(shown_tags(&lake, "public.t"), ("first same".into(), 1));

    after("ALTER TABLE t ALTER n TYPE BIGINT, ADD later INT; UPDATE t SET n = 5000000000 WHERE id = 1", &[]);
    lake.table_command("tag second");
    after("TRUNCATE t; INSERT INTO t VALUES (7, 7, 'c', 7)", &[]);
    lake.table_command("compact");
    let expiry = lake.try_table_command("expire --keep 1").assert_success();
    assert!(!expiry.stderr.contains("did not write"), "{}", expiry.stderr);
    lake.table_command("clean --older-than 0s");
    for flags in [&[][..], &["--set=metadata.iceberg.format-version=3"]] {
        after("", flags);
        assert_eq!(rows_at_tag(&lake, PyIceberg, "public.t@first"), first);
        let second = json!([["1", "5000000000", "a", null], ["3", "0", "b", null]]);
        assert_eq!(rows_at_tag(&lake, PyIceberg, "public.t@second"), second);
        assert_mirrors(&lake, &database, &as_readers(&[DuckIceberg, PyIceberg, ClickHouseIceberg, PolarsIceberg]));
    }

    lake.table_command("tag first --delete");
    assert_eq!(rows_at_tag(&lake, PyIceberg, "public.t@same"), first);
    lake.table_command("tag same --delete");
    lake.table_command("tag second --delete");
    assert_eq!(shown_tags(&lake, "public.t"), (String::new(), 0));
    assert_eq!(iceberg_metadata(&lake, "public.t").1["partition-specs"].as_array().unwrap().len(), 1);
}

#[test]
fn a_new_view_gets_the_tags_that_it_can_show_and_a_rollback_removes_later_ones() {
    let lake = Lake::new();
    upsert(&lake, &[(1, "a"), (2, "a")], &[]);
    lake.table_command("compact");
    lake.table_command("tag merged");
    lake.append("in.jsonl", [event("d", json!({"id": 1}), Value::Null)]);
    upsert(&lake, &[], &[]);
    lake.table_command("tag unmerged");
    upsert(&lake, &[(3, "b")], &["--views=iceberg"]);
    lake.table_command("tag early");
    lake.table_command("tag main");
    upsert(&lake, &[(4, "c")], &[]);
    lake.table_command("tag late");
    assert_eq!(shown_tags(&lake, "shop.t"), ("early late merged".into(), 3));
    assert_eq!(rows_at_tag(&lake, PyIceberg, "shop.t@merged"), json!([["1", "a"], ["2", "a"]]));

    lake.table_command("rollback shop.t early");
    assert_eq!(shown_tags(&lake, "shop.t"), ("early merged".into(), 2));
    assert_eq!(rows_at_tag(&lake, PyIceberg, "shop.t@early"), json!([["2", "a"], ["3", "b"]]));
    upsert(&lake, &[], &["--views=none"]);
    assert_eq!(lake.file_names("shop.t", "metadata"), [""; 0]);
}
