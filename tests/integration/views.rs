//! The readers of Iceberg and Delta find the source's rows, whatever the columns and partitions are and have been.

use serde_json::{Value, json};

use crate::support::ViewReader::{self, *};
use crate::support::{
    Database, Lake, PipelineFixture, Reader, as_readers, assert_filtered_equal, assert_mirrors, start_minio,
};
use crate::values::{POSTGRES, Sample, postgres_with_own_types, sample_table};

/// The tables `t`, `parts` and `keyless` after a series of changes, with compactions and expiry, that leaves several
/// generations of deletion vectors.
pub struct LifeOfChanges {
    pub lake: Lake,
    database: Database,
    flags: Vec<String>,
}

impl LifeOfChanges {
    /// `t` and `parts` get a column for each of the samples.
    pub fn run(samples: &[Sample], flags: &[&str]) -> Self {
        let options =
            ["public.parts:partition=region", "bucket=2", "public.parts:bucket=-1", "snapshot.num-retained.max=3"];
        let flags = flags.iter().map(|flag| flag.to_string()).chain(options.map(|option| format!("--set={option}")));
        let life = Self { lake: Lake::new(), database: postgres_with_own_types(), flags: flags.collect() };
        life.apply_changes(samples);
        life
    }

    fn apply_changes(&self, samples: &[Sample]) {
        let inserts = ["t", "parts"].map(|table| sample_table(&self.database, table, samples));
        inserts.iter().for_each(|insert| insert(1));
        self.database.execute("CREATE TABLE keyless AS SELECT id FROM t; ALTER TABLE keyless REPLICA IDENTITY FULL;");
        self.change_all(
        r#"ALTER TABLE # ADD n INT, ADD ratio REAL, ADD price NUMERIC(6, 2), ADD "old name" TEXT, ADD gone INT, ADD region TEXT;
         UPDATE # SET n = id, ratio = id / 8.0, price = id / 4.0, "old name" = 'v' || id, gone = 1,
           region = (ARRAY['a/b: é%', 'north', NULL])[id % 3 + 1];"#,
    );
        self.change_all("UPDATE # SET n = -n, region = 'south' WHERE id % 7 = 0; DELETE FROM # WHERE id % 11 = 0;");
        self.change_all(r#"ALTER TABLE # RENAME "old name" TO "New, (name)"; UPDATE # SET n = 0 WHERE id = 1;"#);
        self.change_all("ALTER TABLE # DROP gone; UPDATE # SET n = 0 WHERE id = 2;");
        self.change_all("ALTER TABLE # ADD gone TEXT; UPDATE # SET gone = 'back' WHERE id = 3;");
        self.lake.table_command("compact");
        self.change_all("ALTER TABLE # ALTER n TYPE BIGINT, ALTER ratio TYPE FLOAT8, ALTER price TYPE NUMERIC(20, 2);");
        inserts.iter().for_each(|insert| insert(1001));
        self.change_all("UPDATE # SET n = 5000000000 WHERE id % 5 = 0; DELETE FROM # WHERE id % 13 = 0;");
        self.change_all("DELETE FROM # WHERE id = 4;");
        self.change_all("UPDATE # SET region = NULL WHERE id = 6;");
    }

    /// Runs `sql` with each table's name in the place of `#`, and syncs.
    pub fn change(&self, tables: &[&str], sql: &str) {
        self.database.execute(&String::from_iter(tables.iter().map(|table| sql.replace('#', table))));
        self.lake.sync(&self.database.url(), &Vec::from_iter(self.flags.iter().map(String::as_str)));
    }

    pub fn change_all(&self, sql: &str) {
        self.change(&["t", "parts", "keyless"], sql);
    }

    #[track_caller]
    pub fn assert_read_by(&self, view_readers: &[ViewReader]) {
        let (lake, database) = (&self.lake, &self.database);
        assert_mirrors(lake, database, &[&as_readers(view_readers)[..], &[Reader::Rust]].concat());
        let filters = [
            ["t", "id", "6"],
            ["t", "n", "5000000000"],
            ["t", "n", "8"],
            ["parts", "region", "a/b: é%"],
            ["keyless", "gone", "back"],
        ];
        assert_filtered_equal(lake, database, &as_readers(view_readers), &filters);
    }
}

fn a_life_of_changes(flags: &[&str], view_readers: &[ViewReader]) -> Lake {
    let life = LifeOfChanges::run(POSTGRES, flags);
    life.assert_read_by(view_readers);
    life.lake
}

#[test]
fn both_views_follow_every_change() {
    a_life_of_changes(&["--views", "iceberg,delta"], &ViewReader::WITHOUT_JVM);
}

const VERSION_3: [&str; 4] = ["--views", "iceberg", "--set", "metadata.iceberg.format-version=3"];

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn version_3_of_iceberg_follows_with_puffin_files() {
    let lake = a_life_of_changes(&VERSION_3, &[DuckIceberg, PyIceberg]);
    let names = lake.file_names("public.t", "metadata");
    assert!(names.iter().any(|name| name.ends_with(".puffin")) && !names.iter().any(|name| name.ends_with(".parquet")));
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn spark_reads_all_three_formats() {
    a_life_of_changes(&["--views", "iceberg,delta"], &ViewReader::SPARK);
    a_life_of_changes(&VERSION_3, &[SparkIceberg]);
}

/// Renames and widens columns. MySQL logs these changes, so they need no new copy. Returns how often the table was
/// rewritten.
pub fn new_names_and_wider_types(views: &str, view_readers: &[ViewReader]) -> String {
    let (database, lake) = (Database::mysql(), Lake::new());
    for sql in [
        "CREATE TABLE t (id INT PRIMARY KEY, tiny TINYINT, n INT, ratio FLOAT, price DECIMAL(6, 2), a TEXT, b TEXT, gone INT);
         INSERT INTO t VALUES (1, -1, 1, 0.1, -1.25, 'a', 'b', 1), (2, 2, 2, 0.2, 2.5, 'a', 'b', 2), (3, 3, 3, 0.3, 3, 'a', 'b', 3);",
        "ALTER TABLE t RENAME COLUMN a TO b, RENAME COLUMN b TO a;",
        "ALTER TABLE t MODIFY tiny BIGINT, MODIFY n BIGINT, CHANGE price cost DECIMAL(30, 2);",
        "ALTER TABLE t DROP gone; UPDATE t SET n = 5000000000 WHERE id = 3;",
        "ALTER TABLE t ADD Gone INT;",
    ] {
        database.execute(sql);
        let log = lake.sync(&database.url(), &["--views", views]);
        assert!(!log.repeated_work(), "{log}");
    }
    assert_mirrors(&lake, &database, &as_readers(view_readers));
    let filters = [["t", "n", "2"], ["t", "n", "5000000000"], ["t", "a", "b"], ["t", "cost", "-1.25"]];
    assert_filtered_equal(&lake, &database, &as_readers(view_readers), &filters);
    lake.sql(&format!("SELECT count(*) FROM {}.\"t$tags\"", database.lake_name()))
}

#[test]
fn iceberg_needs_a_rewrite_only_for_a_reused_name_and_delta_also_for_new_names_and_wider_types() {
    assert_eq!(new_names_and_wider_types("iceberg", &[DuckIceberg, PyIceberg]), "1");
    assert_eq!(new_names_and_wider_types("delta", &[DuckDelta, DeltaLake]), "3");
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn spark_reads_old_files_under_new_names_and_wider_types() {
    new_names_and_wider_types("iceberg", &[SparkIceberg]);
}

/// A table for each type of partition. Each has the column `p` with the given values, and loses its first row.
pub fn partitions_and_nested_values(view_readers: &[ViewReader]) {
    let cases: [(&str, &[(Value, Value)]); 11] = [
        ("BOOLEAN", &[(json!(true), json!("true")), (json!(false), json!("false"))]),
        ("TINYINT", &[(json!(-128), json!("-128"))]),
        ("BIGINT", &[(json!(i64::MAX), json!(i64::MAX.to_string()))]),
        ("DECIMAL(9, 2)", &[(json!("-1.50"), json!("-1.50")), (json!("0.05"), json!("0.05"))]),
        ("DECIMAL(30, 0)", &[(json!("-123456789012345678901234"), json!("-123456789012345678901234"))]),
        ("DATE", &[(json!("1969-12-31"), json!("-1"))]),
        ("TIME", &[(json!("23:59:58.120"), json!("23:59:58.120"))]),
        ("TIMESTAMP(3)", &[(json!("1970-01-01 00:00:01.250"), json!("1250000"))]),
        ("TIMESTAMP(6) WITH LOCAL TIME ZONE", &[(json!("1970-01-01T01:00:00.000001+01:00"), json!("1"))]),
        ("STRING", &[(json!("a b+c%20#?"), json!("a b+c%20#?")), (json!(" "), json!(" "))]),
        ("VARCHAR(9)", &[(json!(""), json!("")), (json!("NULL"), json!("NULL"))]),
    ];
    let (lake, names) = (Lake::new(), Vec::from_iter((0..cases.len()).map(|nth| format!("p{nth}"))));
    let mut flags = ["--views=delta,iceberg,hudi", "--primary-key=id", "--set=partition=p"].map(String::from).to_vec();
    flags.push(
        "--set=inlet.type.nested=ROW<at TIMESTAMP(3), clocks ARRAY<TIME>, scores MAP<STRING, ARRAY<SMALLINT>>>".into(),
    );
    let nested = json!({"at": "1970-01-01 00:00:02", "clocks": ["01:02:03", null], "scores": {"k": [1, null]}});
    let event = |op, table: &str, id: usize, p: &Value| {
        let row = json!({"id": id, "p": p, "nested": nested});
        json!({"op": op, "before": (op == "d").then_some(&row), "after": (op != "d").then_some(&row), "source": {"db": "shop", "table": table}})
    };
    let mut expected = Vec::new();
    for (name, (kind, values)) in names.iter().zip(cases) {
        flags.push(format!("--set=shop.{name}:inlet.type.p={kind}"));
        let values = [&values[..1], values, &[(Value::Null, Value::Null)]].concat();
        lake.append("in.jsonl", values.iter().enumerate().map(|(id, (given, _))| event("c", name, id, given)));
        let shown = json!(["2000000", ["01:02:03", null], [["k", ["1", null]]]]);
        let rows = values.iter().enumerate().skip(1).map(|(id, (_, text))| json!([id.to_string(), text, shown]));
        expected.push(Vec::from_iter(rows));
    }
    let flags = Vec::from_iter(flags.iter().map(String::as_str));
    lake.sync("in.jsonl", &flags);
    lake.append("in.jsonl", names.iter().zip(cases).map(|(name, (_, values))| event("d", name, 0, &values[0].0)));
    lake.sync("in.jsonl", &flags);

    for reader in as_readers(view_readers) {
        let mut found = reader.read(&lake, "shop", &Vec::from_iter(names.iter().map(|name| (name.as_str(), None))));
        found.iter_mut().for_each(|rows| rows.sort_by_key(Value::to_string));
        names
            .iter()
            .zip(found.iter().zip(&expected))
            .for_each(|(name, (found, expected))| assert_eq!(found, expected, "{reader:?} reads {name}"));
    }
    let partitions = |table| lake.delta_actions(table, "metaData").pop().unwrap()["partitionColumns"].clone();
    assert_eq!([partitions("shop.p9"), partitions("shop.p10")], [json!(["p"]), json!([])]);
}

#[test]
fn every_type_of_partition_and_nested_values() {
    partitions_and_nested_values(&[HudiRs, DuckIceberg, DuckDelta, PyIceberg, DeltaLake]);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn spark_reads_every_type_of_partition_and_nested_values() {
    partitions_and_nested_values(&[SparkHudi, SparkIceberg, SparkDelta]);
}

#[test]
fn statistics_let_readers_skip_files() {
    let lake = Lake::new();
    lake.append("in.jsonl", (0..4).map(|id| json!({"id": id, "name": format!("n{id}"), "part": id})));
    lake.sync("in.jsonl", &["--views=iceberg,delta", "--set=partition=part"]);
    let planned =
        Reader::View(Planned).read(&lake, "default", &[("in", Some(("id", "2"))), ("in", Some(("name", "n9")))]);
    assert_eq!(json!(planned), json!([[["1", "1"]], [["0", "0"]]]));
}

fn the_ends_of_time(view_readers: &[ViewReader]) {
    let (database, lake) = (Database::postgres(), Lake::new());
    for sql in [
        "CREATE TABLE t (id INT PRIMARY KEY, at TIMESTAMPTZ, wall TIMESTAMP, day DATE); CREATE TABLE parts (LIKE t INCLUDING ALL);",
        "INSERT INTO t VALUES (1, '0001-01-01 00:00:00Z', '0001-01-01', '0001-01-01'), (2, '2020-01-01Z', '2020-01-01', '2020-01-01');",
        "INSERT INTO t VALUES (3, '9999-12-31 23:59:59.999999Z', '9999-12-31 23:59:59.999999', '9999-12-31'); INSERT INTO parts TABLE t;",
    ] {
        database.execute(sql);
        lake.sync(&database.url(), &["--views=iceberg,delta", "--set=public.parts:partition=at,wall,day"]);
    }
    // The SQL dialect of deltalake cannot express such times, so deltalake reads without a filter.
    assert_mirrors(&lake, &database, &as_readers(&[view_readers, &[DeltaLake]].concat()));
    let filters = [
        ("at", "0001-01-01T00:00:00+00:00"),
        ("at", "9999-12-31T23:59:59.999999+00:00"),
        ("wall", "0001-01-01T00:00:00"),
        ("wall", "9999-12-31T23:59:59.999999"),
        ("day", "0001-01-01"),
        ("day", "9999-12-31"),
    ];
    let requests =
        Vec::from_iter(["t", "parts"].into_iter().flat_map(|table| filters.map(|filter| (table, Some(filter)))));
    for reader in as_readers(view_readers) {
        let found = reader.read(&lake, "public", &requests);
        let ids = Vec::from_iter(found.iter().map(|rows| Vec::from_iter(rows.iter().map(|row| &row[0]))));
        assert_eq!(json!(ids), json!([["1"], ["3"]].repeat(6)), "{reader:?}");
    }
}

#[test]
fn statistics_and_partitions_hold_extreme_dates() {
    the_ends_of_time(&[DuckIceberg, DuckDelta, PyIceberg]);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn spark_finds_extreme_dates() {
    the_ends_of_time(&[SparkIceberg, SparkDelta]);
}

#[test]
fn views_on_s3() {
    let ((_minio, environment), database) = (start_minio(), Database::postgres());
    let lake = Lake { warehouse: "s3://lake/some/prefix".into(), environment, ..Lake::new() };
    let flags = ["--views=iceberg,delta", "--set=snapshot.num-retained.max=2", "--set=public.parts:partition=region"];
    for sql in [
        "CREATE TABLE # (id INT PRIMARY KEY, n INT, region TEXT); INSERT INTO # SELECT i, i, 'a/' || i % 2 FROM generate_series(1, 4) i;",
        "ALTER TABLE # RENAME n TO m; ALTER TABLE # ALTER m TYPE BIGINT;",
        "UPDATE # SET m = 5000000000 WHERE id = 2; DELETE FROM # WHERE id = 3;",
    ] {
        database.execute(&String::from_iter(["t", "parts"].map(|table| sql.replace('#', table))));
        lake.sync(&database.url(), &flags);
    }
    for reader in as_readers(&ViewReader::WITHOUT_JVM) {
        for mut rows in reader.read(&lake, "public", &[("t", None), ("parts", None)]) {
            rows.sort_by_key(Value::to_string);
            assert_eq!(
                json!(rows),
                json!([["1", "1", "a/1"], ["2", "5000000000", "a/0"], ["4", "4", "a/0"]]),
                "{reader:?}"
            );
        }
    }
}

fn flinks_iceberg_sink(reader: ViewReader) {
    let fixture = PipelineFixture::new(
        Database::mysql(),
        "CREATE TABLE t (id INT PRIMARY KEY, at DATETIME(3), region TEXT); INSERT INTO t VALUES (1, '1970-01-01 00:00:01.5', 'a'), (2, NULL, 'a');",
    );
    let sink = "sink:\n  type: iceberg\n  catalog.properties.type: hadoop\n  catalog.properties.warehouse: lake\n  \
                table.properties.format-version: 2\n  table.properties.write.upsert.enabled: true\n  partition.key: DB.t:region";
    fixture.write_pipeline(sink).execute_and_run("");
    fixture.execute_and_run(
        "ALTER TABLE t ADD opens TIME DEFAULT '08:30:00'; UPDATE t SET region = 'b', opens = '09:00:00' WHERE id = 2;",
    );
    let mut rows = Reader::View(reader).read(&fixture.lake, fixture.database.lake_name(), &[("t", None)]).remove(0);
    rows.sort_by_key(Value::to_string);
    assert_eq!(json!(rows), json!([["1", "1500000", "a", "08:30:00"], ["2", null, "b", "09:00:00"]]));
}

#[test]
fn flinks_iceberg_sink_writes_where_a_hadoop_catalog_looks() {
    flinks_iceberg_sink(PyIcebergHadoop);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn spark_finds_flinks_iceberg_sink_through_a_hadoop_catalog() {
    flinks_iceberg_sink(SparkHadoop);
}
