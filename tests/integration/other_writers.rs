//! Tables that Java Paimon has created, with features that inlet's sources never produce: other types, ORC files, and
//! options that inlet must refuse.

use serde_json::{Value, json};

use crate::changes::{event, upsert};
use crate::support::{Lake, ViewReader, as_readers, java_paimon};

fn step(lake: &Lake, table: &str, what: &str, mut more: Value) -> Value {
    (more["warehouse"], more["table"], more["do"]) = (lake.warehouse.as_str().into(), table.into(), what.into());
    more
}

fn columns() -> Value {
    let point = json!({"type": "ROW", "fields": [{"id": 0, "name": "x", "type": "INT"}, {"id": 1, "name": "on", "type": "DATE"}]});
    json!({
        "id": "INT NOT NULL", "small": "TINYINT", "name": "VARCHAR(20) NOT NULL", "code": "CHAR(2)", "ratio": "FLOAT", "flag": "BOOLEAN",
        "price": "DECIMAL(9, 2)", "huge": "DECIMAL(30, 4)", "day": "DATE", "clock": "TIME(3)", "second": "TIMESTAMP(0)", "micro": "TIMESTAMP(6)",
        "instant": "TIMESTAMP(3) WITH LOCAL TIME ZONE", "point": point, "points": {"type": "ARRAY", "element": point},
        "scores": {"type": "MAP", "key": "STRING", "value": {"type": "ARRAY", "element": "BIGINT"}},
    })
}

fn row(id: i64) -> Value {
    json!({
        "id": id, "small": -5, "name": "a/b: é%", "code": "xy", "ratio": 0.5, "flag": true, "price": "-1.50", "huge": "12345678901234567890.1234",
        "day": "1969-12-31", "clock": "23:59:58.123", "second": "2024-02-29 10:30:00", "micro": "2001-01-01 00:00:07.000100",
        "instant": "2024-06-01 12:00:00.250", "point": {"x": 1, "on": "2020-01-01"}, "points": [{"x": null, "on": null}, null],
        "scores": {"k": [1, null]},
    })
}

fn sparse_row(id: i64) -> Value {
    json!({"id": id, "name": " "})
}

#[test]
fn a_table_of_orc_files_and_other_types_is_rewritten_for_its_views() {
    let lake = Lake::new();
    java_paimon(&[
        step(&lake, "t", "create", json!({"columns": columns(), "key": [], "options": ["file.format=orc"]})),
        step(&lake, "t", "write", json!({"rows": [["+I", row(1)]]})),
    ]);
    let mut ours = row(1);
    ours["instant"] = "2024-06-01T12:00:00.250Z".into();
    lake.append("in.jsonl", [event("c", Value::Null, ours)]);
    lake.sync("in.jsonl", &["--views=iceberg,delta", "--primary-key=shop.t:", "--take-over"]);
    for reader in as_readers(&ViewReader::DUCKDB) {
        let rows = reader.read(&lake, "shop", &[("t", None)]).remove(0);
        assert_eq!((rows.len(), &rows[0]), (2, &rows[1]));
        assert_eq!(json!([rows[0][9], rows[0][10]]), json!(["23:59:58.123", "1709202600000000"]));
    }
}

#[test]
fn every_type_is_read_from_orc_and_parquet_and_written_beside_them() {
    const PARTITIONS: &str = "partition=name,small,flag,price,huge,day,clock,second,micro";
    let tables: [(&str, &[&str], &[&str]); 5] = [
        ("orc", &["id"], &["bucket=2", "file.format=orc"]),
        (
            "thin",
            &["id"],
            &["bucket=2", "data-file.thin-mode=true", "metadata.stats-mode=none", "fields.day.stats-mode=full"],
        ),
        (
            "indexed",
            &[],
            &[
                "file-index.bloom-filter.columns=id,small,name,ratio,day,clock,second,micro",
                "file-index.bloom-filter.name.items=10",
            ],
        ),
        ("parted", &[], &[PARTITIONS]),
        ("spelled", &[], &[PARTITIONS, "partition.legacy-name=false", "partition.default-name=none"]),
    ];
    let lake = Lake::new();
    let made = tables.iter().flat_map(|(table, key, options)| {
        [
            step(&lake, table, "create", json!({"columns": columns(), "key": key, "options": options})),
            step(&lake, table, "write", json!({"rows": [["+I", row(1)], ["+I", sparse_row(2)]]})),
            step(&lake, table, "add", json!({"column": ["point", "label"]})),
        ]
    });
    java_paimon(&Vec::from_iter(made));

    let expected = r#"{"id":1,"small":-5,"name":"a/b: é%","code":"xy","ratio":0.5,"flag":true,"price":-1.50,"huge":12345678901234567890.1234,"day":"1969-12-31","clock":"23:59:58.123","second":"2024-02-29T10:30:00","micro":"2001-01-01T00:00:07.000100","instant":"2024-06-01T12:00:00.250Z","point":{"x":1,"on":"2020-01-01","label":null},"points":[{"x":null,"on":null},null],"scores":{"k":[1,null]}}"#;
    for (table, ..) in tables {
        let found = lake.try_sql(
            &format!("SELECT * FROM shop.{table} WHERE id = 1 AND name = 'a/b: é%' AND day = '1969-12-31'"),
            "jsonl",
        );
        assert_eq!(found.assert_success().stdout.trim(), expected, "{table}");
        let mut ours = row(3);
        ours["instant"] = "2024-06-01T14:00:00.250+02:00".into();
        lake.append(
            "in.jsonl",
            [ours, sparse_row(4)].map(|row| json!({"op": "c", "after": row, "source": {"db": "shop", "table": table}})),
        );
    }
    let keys = tables.map(|(table, key, _)| format!("--primary-key=shop.{table}:{}", key.join(",")));
    lake.sync("in.jsonl", &[&keys.each_ref().map(String::as_str)[..], &["--take-over"]].concat());
    lake.table_command("compact shop.orc,shop.thin");
    lake.table_command("fsck");
    assert_eq!(lake.sql("SELECT count(*), sum(file_count) FROM shop.parted$partitions"), "2,4");

    // With a filter, Java finds inlet's rows only if inlet writes partitions, statistics and bloom filters as Java
    // does.
    let filters = ["small", "name", "ratio", "price", "day", "clock", "second", "micro"].map(|column| {
        json!({"column": column, "value": row(0)[column].as_str().map_or(row(0)[column].to_string(), String::from)})
    });
    let reads = tables.iter().flat_map(|(table, ..)| {
        [json!({})].iter().chain(&filters).map(|filter| step(&lake, table, "read", filter.clone())).collect::<Vec<_>>()
    });
    for (nth, mut rows) in java_paimon(&Vec::from_iter(reads)).into_iter().enumerate() {
        rows.sort_by_key(|row| row[0].to_string());
        rows.iter_mut().for_each(|row| row[0] = Value::Null);
        let (theirs, ours) = rows.split_at(rows.len() / 2);
        assert_eq!((ours, theirs.len()), (theirs, if nth % (1 + filters.len()) == 0 { 2 } else { 1 }), "read {nth}");
    }

    lake.append(
        "in.jsonl",
        [json!({"op": "c", "after": {"id": 5, "small": 128}, "source": {"db": "shop", "table": "orc"}})],
    );
    lake.try_sync("in.jsonl", &keys.each_ref().map(String::as_str)).assert_failure(
        1,
        "shop.orc.small: TINYINT cannot hold `128`",
        "inlet.type.small",
    );
    lake.sync(
        "in.jsonl",
        &[&keys.each_ref().map(String::as_str)[..], &["--set=shop.orc:inlet.type.small=INT"]].concat(),
    );
    assert_eq!(lake.sql("SELECT sum(small) FROM shop.orc"), "118");
}

#[test]
fn a_column_that_another_writer_adds_stays() {
    let lake = Lake::new();
    upsert(&lake, &[(1, "a")], &[]);
    java_paimon(&[
        step(&lake, "t", "add", json!({"column": ["note"]})),
        step(&lake, "t", "write", json!({"rows": [["+I", {"id": 2, "note": "theirs"}]]})),
    ]);
    upsert(&lake, &[(3, "c")], &[]);
    assert_eq!(lake.sql("SELECT * FROM shop.t ORDER BY id"), "1,a, 2,,theirs 3,c,");
}

#[test]
fn what_is_not_implemented_is_refused_by_name_before_anything_is_written() {
    let lake = Lake::new();
    let refused = [
        ("postponed", json!({"id": "INT"}), "bucket=-2", "postponed buckets", false),
        ("modulo", json!({"id": "INT"}), "bucket-function.type=mod", "`bucket-function.type`", false),
        ("nanos", json!({"id": "INT", "at": "TIMESTAMP(9)"}), "bucket=1", "TIMESTAMP(9)", false),
        ("lasting", json!({"id": "INT"}), "changelog.time-retained=2d", "`changelog.time-retained`", true),
        ("watermarked", json!({"id": "INT"}), "tag.automatic-creation=watermark", "`tag.automatic-creation`", true),
    ];
    java_paimon(&refused.each_ref().map(|(table, columns, option, ..)| {
        step(&lake, table, "create", json!({"columns": columns, "key": ["id"], "options": [option]}))
    }));
    for (table, _, _, cause, is_readable) in refused {
        lake.append(table, [json!({"op": "c", "after": {"id": 1}, "source": {"db": "shop", "table": table}})]);
        lake.try_sync(table, &["--primary-key=id"]).assert_failure(1, cause, "");
        lake.try_table_command(&format!("compact shop.{table}")).assert_failure(1, cause, "");
        assert_eq!(lake.try_sql(&format!("SELECT * FROM shop.{table}"), "csv").code == Some(0), is_readable);
        assert_eq!(
            (
                std::fs::read_dir(lake.table_folder(&format!("shop.{table}"))).unwrap().count(),
                lake.metadata(&format!("shop.{table}"), "schema").len()
            ),
            (1, 1)
        );
    }
}
