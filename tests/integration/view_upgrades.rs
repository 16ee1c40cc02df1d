//! The tables and views of earlier releases become readable by the engines that refused them.

use std::fs::{self, File};
use std::process::Command;

use parquet::file::metadata::ParquetMetaDataReader;
use serde_json::{Value, json};

use crate::changes::upsert;
use crate::support::ViewReader::*;
use crate::support::{Lake, Reader, as_readers, assert_rows, output_of, project_path};
use crate::view_tags::{iceberg_metadata, rows_at_tag};

/// A lake that release 0.1 has written with Delta views, after a run with these flags that finds no change.
pub fn released_lake_with_views(flags: &[&str]) -> Lake {
    let (lake, stored) = (Lake::new(), project_path("tests/stored/1/delta_views/."));
    output_of(Command::new("cp").arg("-R").arg(stored).arg(lake.folder.path()), "");
    upsert(&lake, &[], flags);
    lake
}

fn rows() -> Vec<Value> {
    vec![json!(["1", "a"]), json!(["2", "b"]), json!(["3", "a"])]
}

fn field_ids(schema: &Value) -> Value {
    schema["fields"].as_array().unwrap().iter().map(|field| field["id"].clone()).collect()
}

#[test]
fn deletion_vectors_move_at_the_next_start_without_a_change_of_data() {
    let lake = released_lake_with_views(&[]);
    let moved = lake.delta_actions("shop.t", "add").pop().unwrap();
    assert!(moved["deletionVector"]["pathOrInlineDv"].as_str().unwrap().starts_with("deltaVectors"), "{moved}");
    assert_eq!(moved["dataChange"], false);
    assert_rows(&lake, "shop.t", &as_readers(&[DeltaLake, DuckDelta]), &rows());
    let log = lake.file_names("shop.t", "_delta_log");
    upsert(&lake, &[], &[]);
    assert_eq!(lake.file_names("shop.t", "_delta_log"), log);

    upsert(&lake, &[(4, "c")], &[]);
    lake.table_command("expire --keep 1");
    assert_eq!(lake.file_names("shop.t", "_delta_vectors"), [""; 0]);
    assert_rows(&lake, "shop.t", &as_readers(&[DeltaLake]), &[rows(), vec![json!(["4", "c"])]].concat());
}

#[test]
fn clickhouse_reads_old_files_after_the_next_start() {
    let lake = released_lake_with_views(&["--views=iceberg"]);
    // Earlier releases counted only the table's own columns.
    let (path, mut metadata) = iceberg_metadata(&lake, "shop.t");
    metadata["last-column-id"] = 1.into();
    fs::write(path, metadata.to_string()).unwrap();
    upsert(&lake, &[], &[]);
    assert_eq!(iceberg_metadata(&lake, "shop.t").1["snapshots"], metadata["snapshots"]);
    assert_rows(&lake, "shop.t", &as_readers(&[ClickHouseIceberg]), &rows());
}

#[test]
fn an_option_rewrites_old_files_once_and_new_ones_never() {
    const UPGRADE: &str = "--set=inlet.upgrade-files=true";
    let lake = released_lake_with_views(&["--views=iceberg,delta"]);
    upsert(&lake, &[], &[UPGRADE]);
    let (_, metadata) = iceberg_metadata(&lake, "shop.t");
    assert_eq!(Value::from_iter(metadata["schemas"].as_array().unwrap().iter().map(field_ids)), json!([[2, 1]]));
    let readers = [as_readers(&[DaftIceberg, ClickHouseIceberg, DeltaLake]), Reader::ALL.to_vec()].concat();
    assert_rows(&lake, "shop.t", &readers, &rows());
    assert_eq!(lake.sql("SELECT count(*) FROM shop.t VERSION AS OF 'first'"), "3");

    let snapshots = lake.file_names("shop.t", "snapshot");
    upsert(&lake, &[], &[UPGRADE]);
    assert_eq!(lake.file_names("shop.t", "snapshot"), snapshots);
    upsert(&lake, &[(1, "c")], &[]);
    assert_rows(&lake, "shop.t", &readers, &[&[json!(["1", "c"])], &rows()[1..]].concat());

    let lake = Lake::new();
    upsert(&lake, &[(1, "a")], &[]);
    upsert(&lake, &[], &[UPGRADE]);
    let [name] = &lake.file_names("shop.t", "bucket-0")[..] else { panic!("the new table was rewritten") };
    let file = File::open(lake.table_folder("shop.t").join("bucket-0").join(name)).unwrap();
    let footer = ParquetMetaDataReader::new().parse_and_finish(&file).unwrap();
    let columns = footer.file_metadata().schema().get_fields().iter();
    assert_eq!(
        Vec::from_iter(columns.map(|column| (column.name(), column.get_basic_info().id()))),
        [
            ("id", 1),
            ("value", 2),
            ("_KEY_id", 1073741824),
            ("_SEQUENCE_NUMBER", 1073741822),
            ("_VALUE_KIND", 1073741821)
        ]
    );
}

#[test]
fn an_old_table_gets_a_readable_hudi_view_and_keeps_its_tags() {
    let lake = released_lake_with_views(&["--views=iceberg"]);
    // This tag shares a file with the tag `first`, and has a deletion vector for it.
    lake.table_command("tag shop.t second --retain 30d");
    upsert(&lake, &[(4, "c")], &["--views=iceberg,hudi"]);
    let obstacle = || {
        let status = lake.status();
        let mut obstacles = status["tables"].as_array().unwrap().iter().map(|it| &it["views"]["hudi"]["obstacle"]);
        obstacles.find(|obstacle| !obstacle.is_null()).cloned()
    };
    assert!(obstacle().is_some());
    let tag_times = || {
        let tag: Value =
            serde_json::from_slice(&fs::read(lake.table_folder("shop.t").join("tag/tag-second")).unwrap()).unwrap();
        json!([tag["tagCreateTime"], tag["tagTimeRetained"]])
    };
    let times = tag_times();

    assert!(lake.table_command("expire --keep 1").contains("shop.t: renamed the files of 2 tags"));
    assert!(!lake.table_command("expire --keep 1").contains("renamed"));
    lake.table_command("clean --older-than 0s");
    assert_eq!((obstacle(), tag_times()), (None, times));
    assert_rows(&lake, "shop.t", &as_readers(&[HudiRs]), &[rows(), vec![json!(["4", "c"])]].concat());
    assert_eq!(lake.sql("SELECT value FROM shop.t VERSION AS OF 'first' ORDER BY id"), "a a a");
    assert_eq!(rows_at_tag(&lake, PyIceberg, "shop.t@second"), json!(rows()));

    lake.table_command("tag shop.t first --delete");
    lake.table_command("rollback shop.t second");
    assert_rows(&lake, "shop.t", &Reader::ALL[..], &rows());
    lake.table_command("fsck");
}
