//! Table options through the command line: what a source's changes become under them, and what is refused.

use serde_json::{Value, json};

use crate::changes::{event, upsert};
use crate::support::{
    Database, Lake, Reader, assert_filtered_equal, assert_mirrors, assert_never_diverged, assert_rows,
};

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn a_database_is_mirrored_into_every_layout() {
    let (database, lake) = (Database::postgres(), Lake::new());
    let layouts = [
        ("parted", "id, day", "partition=day"),
        ("crossing", "id", "partition=day,region"),
        ("dynamic", "id", "bucket=-1 dynamic-bucket.target-row-num=40"),
        ("masked", "id", "deletion-vectors.enabled=true bucket=2"),
        ("ordered", "id", "sequence.field=n"),
        ("no_key", "", "partition=region"),
    ];
    let on_all = |sql: &str| database.execute(&layouts.map(|(table, ..)| sql.replace("{}", table)).join(";"));
    for (table, key, _) in layouts {
        let key = if key.is_empty() {
            format!("); ALTER TABLE {table} REPLICA IDENTITY FULL")
        } else {
            format!(", PRIMARY KEY ({key}))")
        };
        database.execute(&format!("CREATE TABLE {table} (id int, day date, region text, n int, big text{key}; ALTER TABLE {table} ALTER big SET STORAGE EXTERNAL"));
    }
    on_all(
        "INSERT INTO {} SELECT n, DATE '2024-01-01' + n % 2, nullif('r/' || n % 3, 'r/0'), 1, repeat(n::text, 3000 * (n < 9)::int) FROM generate_series(1, 100) n",
    );
    let options = layouts
        .iter()
        .flat_map(|(table, _, options)| options.split(' ').map(move |option| format!("--set=public.{table}:{option}")));
    lake.sync(&database.url(), &Vec::from_iter(Vec::from_iter(options).iter().map(String::as_str)));

    // The large values are not in the log, and have to be found in the rows' old partitions.
    on_all(
        "UPDATE {} SET day = day + 5, region = 'moved', n = 2 WHERE id % 4 = 1; DELETE FROM {} WHERE id % 10 = 3; UPDATE {} SET id = 200 WHERE id = 2",
    );
    assert_never_diverged(&lake.sync(&database.url(), &[]));
    on_all("ALTER TABLE {} ADD COLUMN added int DEFAULT 7; UPDATE {} SET n = 3 WHERE id > 90");
    assert_never_diverged(&lake.sync(&database.url(), &[]));

    assert_mirrors(&lake, &database, &Reader::ALL);
    let filters = [
        ["parted", "id", "5"],
        ["crossing", "region", "r/2"],
        ["dynamic", "id", "200"],
        ["masked", "n", "1"],
        ["no_key", "region", "moved"],
    ];
    assert_filtered_equal(&lake, &database, &Reader::ALL, &filters);
    assert!(lake.table_folder("public.crossing").join("day=19723/region=r%2F2/bucket-0").is_dir());
    assert_eq!(lake.sql("SELECT max(bucket) FROM public.dynamic$files"), "2");
    lake.table_command("fsck");
}

#[test]
fn a_table_changes_its_mode_but_not_its_meaning() {
    let lake = Lake::new();
    upsert(&lake, &[(1, "a"), (2, "a")], &[]);
    upsert(&lake, &[(1, "b")], &[]);
    upsert(&lake, &[(2, "c")], &["--set=deletion-vectors.enabled=true"]);
    upsert(&lake, &[(1, "d")], &[]);
    assert_rows(&lake, "shop.t", &[Reader::Inlet, Reader::Rust], &[json!(["1", "d"]), json!(["2", "c"])]);
    assert_eq!(lake.sql("SELECT min(level) > 0 FROM shop.t$files"), "true");

    // `ignore-delete` must apply only to later deletes, not to the delete that is already stored.
    let other = Lake::new();
    upsert(&other, &[(1, "a"), (2, "a")], &[]);
    for (id, flags) in [(1, &[][..]), (2, &["--set=ignore-delete=true"])] {
        other.append("in.jsonl", [event("d", json!({"id": id}), Value::Null)]);
        upsert(&other, &[], flags);
    }
    assert_eq!(other.sql("SELECT id FROM shop.t"), "2");

    for (option, cause, remedy) in [
        ("merge-engine=first-row", "has merge-engine=deduplicate", "leave the option out"),
        ("partition=value", "has no `partition`", "leave the option out"),
        ("bucket=4", "has bucket=1", "inlet table rescale"),
        ("changelog-producer=full-compaction", "rules out `deletion-vectors.enabled`", "correct the options"),
    ] {
        lake.try_sync("in.jsonl", &["--primary-key=id", "--set", option]).assert_failure(2, cause, remedy);
    }
}

#[test]
fn options_and_changes_that_do_not_fit_are_refused_and_nothing_is_lost() {
    let row = json!({"id": 1, "n": i64::MAX, "text": "x"});
    let (insert, delete) = (event("c", Value::Null, row.clone()), event("d", row, Value::Null));
    for (options, code, cause, remedy) in [
        ("fields.n.aggregate-function=median", 2, "`median` is not supported", "correct"),
        ("fields.n.aggregate-function=sum", 2, "needs merge-engine=aggregation", "correct"),
        ("partition=id", 2, "must leave a column of the key out", "correct"),
        ("partition=nope", 2, "names the column nope", "shop.t:KEY=VALUE"),
        ("partition=text bucket=2", 2, "needs bucket=-1", "correct"),
        ("merge-engine=first-row", 1, "first-row does not accept deletes", "ignore-delete"),
        ("merge-engine=partial-update", 1, "partial-update does not accept deletes", "remove-record-on-delete"),
        (
            "merge-engine=aggregation fields.n.aggregate-function=max",
            1,
            "max cannot retract a value of n",
            "fields.n.ignore-retract",
        ),
        (
            "merge-engine=aggregation fields.n.aggregate-function=sum",
            1,
            "the sum of n does not fit its type, BIGINT",
            "inlet.type.n",
        ),
        ("merge-engine=aggregation fields.text.aggregate-function=sum", 1, "BIGINT cannot hold `x`", "inlet.type.text"),
        ("rowkind.field=text", 1, "holds `x`", "+I"),
    ] {
        let lake = Lake::new();
        lake.append("in.jsonl", [insert.clone(), insert.clone(), delete.clone()]);
        let flags = Vec::from_iter(options.split(' ').flat_map(|option| ["--set", option]).chain(["--primary-key=id"]));
        lake.try_sync("in.jsonl", &flags).assert_failure(code, cause, remedy);
        assert!(lake.metadata("shop.t", "schema").is_empty(), "{options}");
    }
}
