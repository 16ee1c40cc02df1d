//! ClickHouse, Polars, Daft, Trino, Presto and Hive find the source's rows. Where a test changes the data for an engine,
//! it names the engine's limit.

use serde_json::{Value, json};

use crate::changes::event;
use crate::support::ViewReader::*;
use crate::support::{CatalogServer, Database, Lake, QueryServer, as_readers, assert_mirrors, assert_rows};
use crate::values::{POSTGRES, Sample};
use crate::view_tags::rows_at_tag;
use crate::view_upgrades::released_lake_with_views;
use crate::views::{LifeOfChanges, new_names_and_wider_types, partitions_and_nested_values};

const BOTH: &str = "--views=iceberg,delta";
/// Hive's and Hudi's schemas do not allow a comma in a column's name.
const PLAIN_NAME: &str = r#"ALTER TABLE # RENAME "New, (name)" TO new_name; UPDATE # SET n = 0 WHERE id = 7;"#;

/// All samples, but with timestamps of whole milliseconds after 1970, and without a time zone.
fn samples_with_simple_timestamps() -> Vec<Sample<'static>> {
    let others = POSTGRES.iter().copied().filter(|(_, lake_type, _)| !lake_type.contains("TIMESTAMP"));
    let timestamps = [
        ("timestamp(3)", "TIMESTAMP(6)", "to_timestamp(? * 1e10)"),
        ("timestamp(3)[]", "ARRAY TIMESTAMP(6)", "ARRAY[to_timestamp(? * 1e10), NULL]"),
    ];
    others.chain(timestamps).collect()
}

#[test]
fn polars_daft_and_clickhouse_follow_every_change() {
    let life = LifeOfChanges::run(POSTGRES, &[BOTH]);
    life.assert_read_by(&[PolarsIceberg, PolarsDelta, DaftIceberg]);

    // ClickHouse has no NULL array, and shows an empty one.
    let arrays = POSTGRES.iter().enumerate().filter(|(_, (_, lake_type, _))| lake_type.starts_with("ARRAY"));
    let update = String::from_iter(arrays.map(|(n, _)| format!("UPDATE # SET c{n} = '{{}}' WHERE c{n} IS NULL;")));
    life.change(&["t", "parts"], &update);
    life.assert_read_by(&[ClickHouseIceberg, ClickHouseDelta]);
}

#[test]
fn polars_daft_and_clickhouse_read_old_files_under_new_names_and_wider_types() {
    assert_eq!(new_names_and_wider_types("iceberg", &[PolarsIceberg, DaftIceberg, ClickHouseIceberg]), "1");
}

#[test]
fn polars_daft_and_clickhouse_read_every_type_of_partition_and_nested_values() {
    partitions_and_nested_values(&[PolarsIceberg, PolarsDelta, DaftIceberg, ClickHouseIceberg, ClickHouseDelta]);
}

/// deltalake 1.1 does not know deletion vectors. The expiry makes it read a checkpoint of the Delta log.
#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn older_polars_and_deltalake_read_floats() {
    let lake = Lake::new();
    let flags = [BOTH, "--primary-key=id", "--set=merge-engine=first-row", "--set=inlet.type.value=DOUBLE"];
    for (id, value) in [(1, json!(0.5)), (2, json!("NaN")), (3, json!(-2.5))] {
        lake.append("in.jsonl", [event("c", Value::Null, json!({"id": id, "value": value}))]);
        lake.sync("in.jsonl", &flags);
    }
    lake.table_command("compact");
    lake.table_command("expire --keep 1");
    let rows = [json!(["1", "0.5"]), json!(["2", "NaN"]), json!(["3", "-2.5"])];
    assert_rows(&lake, "shop.t", &as_readers(&[OlderPolarsIceberg, OlderPolarsDelta]), &rows);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn trino_finds_all_three_views_through_the_metastore() {
    let metastore = CatalogServer::metastore();
    let catalogs = [("iceberg", ""), ("delta", "?database-suffix=_delta"), ("hudi", "?database-suffix=_hudi")];
    let flags = catalogs.map(|(format, options)| format!("--catalog={format}={}{options}", metastore.url()));
    let mut life = LifeOfChanges::run(POSTGRES, &flags.each_ref().map(String::as_str));
    let _trino = QueryServer::trino(&mut life.lake, &metastore);
    life.assert_read_by(&[TrinoIceberg, TrinoDelta]);

    life.lake.table_command("tag before");
    let tagged = rows_at_tag(&life.lake, TrinoIceberg, "public.parts");
    life.change_all(&format!("{PLAIN_NAME} DELETE FROM # WHERE id % 2 = 1;"));
    life.assert_read_by(&[TrinoIceberg, TrinoDelta, TrinoHudi]);
    assert_eq!(rows_at_tag(&life.lake, TrinoIceberg, "public.parts@before"), tagged);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn trino_reads_the_views_of_release_0_1_after_the_next_start() {
    let metastore = CatalogServer::metastore();
    let catalog = format!("--catalog=delta={}?database-suffix=_delta", metastore.url());
    let mut lake = released_lake_with_views(&[&catalog]);
    let _trino = QueryServer::trino(&mut lake, &metastore);
    assert_rows(
        &lake,
        "shop.t",
        &as_readers(&[TrinoDelta]),
        &[json!(["1", "a"]), json!(["2", "b"]), json!(["3", "a"])],
    );
}

/// Presto 0.287 has timestamps in milliseconds, and none with a time zone in Iceberg tables.
#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn presto_follows_every_change() {
    let flags = ["--views=iceberg", "--set=inlet.iceberg.location=catalog"];
    let mut life = LifeOfChanges::run(&samples_with_simple_timestamps(), &flags);
    let _presto = QueryServer::presto(&mut life.lake);
    life.assert_read_by(&[PrestoIceberg]);
}

/// Paimon's connector for Hive 3 has timestamps in milliseconds, and fails on a fraction of a second before 1970.
#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn hive_follows_every_change() {
    let life = LifeOfChanges::run(&samples_with_simple_timestamps(), &[BOTH]);
    life.change_all(PLAIN_NAME);
    life.assert_read_by(&[HivePaimon]);
}

/// Without deletion vectors, Hive has to merge the versions of a key, for which it reads Paimon's system columns.
#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn hive_merges_a_table_without_views() {
    let (database, lake) = (Database::postgres(), Lake::new());
    for sql in [
        "CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t SELECT i, i FROM generate_series(1, 100) i;",
        "UPDATE t SET n = -n WHERE id % 7 = 0; DELETE FROM t WHERE id % 11 = 0;",
    ] {
        database.execute(sql);
        lake.sync(&database.url(), &[]);
    }
    assert_mirrors(&lake, &database, &as_readers(&[HivePaimon]));
}
