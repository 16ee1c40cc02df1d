//! No name in the source can create a path outside the warehouse, collide with another name, or inject SQL into a
//! query.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::ViewReader::{self, *};
use crate::support::{Database, Lake, Reader, as_readers, output_of};

const NAMES: [&str; 16] = [
    "plain",
    "PLAIN",
    "..",
    "../../out",
    "/root",
    "a/b",
    "a%2Fb",
    "a\\b",
    "a.b",
    "a=b c",
    "x\"; DROP TABLE plain; --",
    "x'); --",
    "x`y",
    "t$files",
    "表 Ünï",
    "__DEFAULT_PARTITION__",
];

fn quoted(name: &str, quote: &str) -> String {
    format!("{quote}{}{quote}", name.replace(quote, &quote.repeat(2)))
}

/// Nests the warehouse several folders deep, so that a file whose path escapes it is still found in the test's folder.
fn deep_lake() -> Lake {
    let lake = Lake::new();
    Lake { warehouse: lake.folder.path().join("a/b/c/lake").display().to_string(), ..lake }
}

fn assert_contained(lake: &Lake) {
    let mut find = Command::new("find");
    find.args([".", "-type", "f", "!", "-path", "./a/b/c/lake/*", "!", "-name", "in.jsonl"]).current_dir(&lake.folder);
    assert_eq!(output_of(&mut find, ""), "");
}

#[track_caller]
fn only_row(lake: &Lake, query: &str) -> Value {
    serde_json::from_str(&lake.try_sql(query, "jsonl").assert_success().stdout).unwrap()
}

fn tables_and_columns_keep_their_names(database: Database) {
    let (lake, quote) = (deep_lake(), if database.is_postgres() { "\"" } else { "`" });
    let for_each = |sql: &dyn Fn(usize, String) -> String| {
        database.execute(&String::from_iter(NAMES.iter().enumerate().map(|(nth, name)| sql(nth, quoted(name, quote)))))
    };
    for_each(&|nth, name| {
        format!("CREATE TABLE {name} ({name} INT PRIMARY KEY, n INT); INSERT INTO {name} VALUES ({nth}, 0);")
    });
    lake.sync(&database.url(), &[]);
    for_each(&|nth, name| format!("ALTER TABLE {name} ADD more INT; UPDATE {name} SET n = 1, more = {nth};"));
    lake.sync(&database.url(), &[]);
    lake.verify(&database.url(), &[]).assert_success();
    for (nth, &name) in NAMES.iter().enumerate() {
        let query = format!("SELECT * FROM {}", database.lake_table(&quoted(name, "\"")));
        assert_eq!(only_row(&lake, &query), json!({name: nth, "n": 1, "more": nth}));
    }
    assert_contained(&lake);
}

#[test]
fn postgres() {
    tables_and_columns_keep_their_names(Database::postgres());
}

#[test]
fn mysql() {
    tables_and_columns_keep_their_names(Database::mysql());
}

#[test]
fn databases_and_partitions_keep_their_names() {
    let lake = deep_lake();
    let event = |database: &str, nth: usize| json!({"op": "c", "source": {"db": database, "table": "t"}, "after": {"id": nth, "place": NAMES[nth]}});
    lake.append("in.jsonl", (0..NAMES.len()).flat_map(|nth| [event(NAMES[nth], nth), event("all", nth)]));
    lake.sync("in.jsonl", &["--primary-key=id,place", "--set=partition=place"]);
    for (nth, name) in NAMES.iter().enumerate() {
        let expected = json!({"id": nth, "place": name});
        assert_eq!(only_row(&lake, &format!("SELECT * FROM {}.t", quoted(name, "\""))), expected);
        assert_eq!(only_row(&lake, &format!("SELECT * FROM \"all\".t WHERE place = {}", quoted(name, "'"))), expected);
    }
    assert_contained(&lake);
}

/// Each database and table, with the names under which other engines find them.
const AWKWARD: [[&str; 4]; 4] = [
    ["shop", "t$files", "shop", "t_x24_files"],
    ["shop", "a:b", "shop", "a_x3A_b"],
    ["shop", "50%/#1", "shop", "50_x25__x2F__x23_1"],
    ["sys", "t", "_x73_ys", "t"],
];

fn insert_into_awkward_tables(lake: &Lake, id: i64) {
    let event =
        |[db, table, ..]: [&str; 4]| json!({"op": "c", "source": {"db": db, "table": table}, "after": {"id": id}});
    lake.append("in.jsonl", AWKWARD.map(event));
    lake.sync("in.jsonl", &["--primary-key=id", "--views=iceberg,delta"]);
}

fn other_engines_open_awkward_tables(readers: &[Reader]) {
    let lake = Lake::new();
    insert_into_awkward_tables(&lake, 1);
    for reader in readers {
        for tables in AWKWARD.chunk_by(|a, b| a[2] == b[2]) {
            let found = reader.read(&lake, tables[0][2], &Vec::from_iter(tables.iter().map(|names| (names[3], None))));
            assert_eq!(found, vec![[json!(["1"])]; tables.len()], "{reader:?}");
        }
    }
}

#[test]
fn other_engines_open_tables_whose_names_they_would_misread() {
    let of_views = as_readers(&[DuckIceberg, DuckDelta, PyIceberg, DeltaLake]);
    other_engines_open_awkward_tables(&[&[Reader::Python, Reader::Rust, Reader::Java], &of_views[..]].concat());
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn spark_opens_tables_whose_names_it_would_misread() {
    other_engines_open_awkward_tables(&as_readers(&[SparkPaimon, SparkIceberg, SparkDelta]));
}

#[test]
fn tables_stay_in_the_folders_that_release_0_1_gave_them() {
    let lake = Lake::new();
    insert_into_awkward_tables(&lake, 1);
    let old_folders = ["shop.t$files", "shop.a:b", "shop.50%25%2F%231", "sys.t"].map(|name| lake.table_folder(name));
    let new_folders = AWKWARD.map(|[.., database, table]| lake.table_folder(&format!("{database}.{table}")));
    for (old, new) in old_folders.iter().zip(&new_folders) {
        std::fs::create_dir_all(old.parent().unwrap()).unwrap();
        std::fs::rename(new, old).unwrap();
    }
    insert_into_awkward_tables(&lake, 2);
    lake.table_command("compact");
    for [database, table, ..] in AWKWARD {
        assert_eq!(lake.sql(&format!("SELECT id FROM {database}.{} ORDER BY id", quoted(table, "\""))), "1 2");
    }
    assert!(new_folders.iter().all(|folder| !folder.exists()));
    assert_eq!(Reader::View(PyIcebergCatalog).read(&lake, "shop", &[("a:b", None)])[0].len(), 2);
}

fn columns_that_differ_only_in_case(view_readers: &[ViewReader]) {
    let (database, lake) = (Database::postgres(), Lake::new());
    for sql in [
        "CREATE TABLE # (id INT PRIMARY KEY, name TEXT); INSERT INTO # VALUES (1, 'a'), (2, 'b'), (3, 'c');",
        r#"ALTER TABLE # ADD "Name" TEXT, ADD "NAME" TEXT; UPDATE # SET "Name" = 'x' || id, "NAME" = 'y' || id;"#,
        "DELETE FROM # WHERE id = 3;",
    ] {
        database.execute(&String::from_iter(["t", "u"].map(|table| sql.replace('#', table))));
        lake.sync(&database.url(), &["--views=iceberg,delta"]);
    }
    // The drop changes the names that the other two columns have in the Delta view. Their files must not be read under
    // the previous names.
    database.execute("ALTER TABLE u DROP name; DELETE FROM u WHERE id = 2;");
    lake.sync(&database.url(), &[]);
    let (first, second) = (json!(["1", "a", "x1", "y1"]), json!(["2", "b", "x2", "y2"]));
    for reader in view_readers {
        let mut found =
            Reader::View(*reader).read(&lake, "public", &[("t", None), ("u", None), ("t", Some(("id", "2")))]);
        found[0].sort_by_key(Value::to_string);
        assert_eq!(json!(found), json!([[first, second], [["1", "x1", "y1"]], [second]]), "{reader:?}");
        if format!("{reader:?}").contains("Delta") {
            let filters = [("name", "b"), ("Name_1", "x2"), ("NAME_2", "y2")].map(|filter| ("t", Some(filter)));
            let found = Reader::View(*reader).read(&lake, "public", &filters);
            assert_eq!(json!(found), json!([[second], [second], [second]]), "{reader:?}");
        }
    }
}

#[test]
fn views_have_columns_that_differ_only_in_case() {
    columns_that_differ_only_in_case(&[DuckDelta, DeltaLake, PyIceberg, DuckIceberg]);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn spark_reads_columns_that_differ_only_in_case() {
    columns_that_differ_only_in_case(&[SparkDelta, SparkIceberg]);
}
