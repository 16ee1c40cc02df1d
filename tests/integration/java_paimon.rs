//! inlet and Java Paimon apply the same changes under the same options, and then continue writing each other's tables.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::support::{Lake, java_paimon, seed};

/// The kinds of change that a table receives.
#[derive(Clone, Copy, PartialEq)]
enum Feed {
    WithOldImages,
    /// Updates and deletes do not carry the old row.
    Upserts,
    Inserts,
}

use Feed::*;

const AGGREGATES: &str = "merge-engine=aggregation fields.total.aggregate-function=sum \
    fields.ts.aggregate-function=max fields.ts.ignore-retract=true fields.tags.aggregate-function=collect \
    fields.tags.ignore-retract=true fields.dict.aggregate-function=merge_map fields.dict.ignore-retract=true";
const OTHER_AGGREGATES: &str = "merge-engine=aggregation fields.total.aggregate-function=product \
    fields.ts.aggregate-function=min fields.note.aggregate-function=listagg fields.note.distinct=true \
    fields.flag.aggregate-function=bool_or fields.tags.aggregate-function=first_non_null_value \
    fields.dict.aggregate-function=last_value fields.part.aggregate-function=first_value";
const GROUPS: &str =
    "merge-engine=partial-update fields.ts.sequence-group=note,total fields.total.aggregate-function=sum";

/// A table's name, its key, its options in two parts, and its changes.
const CASES: &[(&str, &str, [&str; 2], Feed)] = &[
    ("plain", "id", ["bucket=3", "file-index.bloom-filter.columns=note"], WithOldImages),
    ("input", "id,part", ["bucket=2 partition=part", "changelog-producer=input"], WithOldImages),
    ("vectors", "id", ["bucket=2 deletion-vectors.enabled=true", "changelog-producer=lookup"], WithOldImages),
    (
        "wide_vectors",
        "id",
        ["bucket=1 deletion-vectors.enabled=true deletion-vectors.bitmap64=true", AGGREGATES],
        WithOldImages,
    ),
    (
        "copy_on_write",
        "id",
        ["bucket=2 full-compaction.delta-commits=1 changelog-producer=full-compaction", AGGREGATES],
        WithOldImages,
    ),
    ("dynamic", "id,part", ["bucket=-1 dynamic-bucket.target-row-num=4", "partition=part"], WithOldImages),
    ("crossing", "id", ["bucket=-1 dynamic-bucket.target-row-num=6", "partition=part"], Upserts),
    ("staying", "id", ["bucket=-1 partition=part", "merge-engine=partial-update"], Inserts),
    ("totals", "id", ["bucket=1", AGGREGATES], WithOldImages),
    (
        "announced_totals",
        "id",
        ["bucket=1 changelog-producer=lookup deletion-vectors.enabled=false", AGGREGATES],
        WithOldImages,
    ),
    ("other_totals", "id", ["bucket=1", OTHER_AGGREGATES], Inserts),
    ("groups", "id", ["bucket=2 changelog-producer=lookup", GROUPS], Inserts),
    (
        "removing",
        "id",
        ["bucket=1 merge-engine=partial-update", "partial-update.remove-record-on-delete=true"],
        Upserts,
    ),
    ("first", "id", ["bucket=2 changelog-producer=lookup", "merge-engine=first-row ignore-delete=true"], Upserts),
    ("ordered", "id", ["bucket=1", "sequence.field=ts ignore-delete=true"], Upserts),
    ("queue", "", ["bucket=2 bucket-key=id", "partition=part"], Inserts),
];
const COLUMNS: [&str; 8] = ["id", "part", "ts", "total", "note", "flag", "tags", "dict"];

struct Event {
    table: &'static str,
    before: Option<Value>,
    after: Option<Value>,
}

/// Java Paimon merges the changes of a commit without the stored row, which gives wrong results for some changes that
/// follow a delete. So a key that is deleted in a round has no other change in that round.
fn rounds(random: &mut StdRng) -> Vec<Vec<Event>> {
    let mut current: BTreeMap<(&str, i64), Value> = BTreeMap::new();
    let round = |round: usize| {
        let mut events = Vec::new();
        for (&(table, key, _, feed), id) in CASES.iter().flat_map(|case| (0..24).map(move |id| (case, id))) {
            let mut small = || random.random_range(1..5);
            let deletes = feed != Inserts && small() == 1;
            for _ in 0..if deletes { 1 } else { small() / 2 + i64::from(round + id as usize == 0) } {
                let mut row = json!({
                    "id": id, "part": format!("p:{}", if key == "id" { small() } else { id % 2 }), "ts": small(), "total": small(),
                    "note": format!("n{}", small()), "flag": small() == 1, "tags": [small().to_string()], "dict": {small().to_string(): "v"},
                });
                if feed != WithOldImages && id > 0 {
                    row[["total", "note", "flag", "tags"][small() as usize - 1]] = Value::Null;
                }
                let old = if deletes { current.remove(&(table, id)) } else { current.insert((table, id), row.clone()) };
                let before = match feed {
                    WithOldImages => old,
                    _ => old
                        .filter(|_| deletes)
                        .map(|_| json!({"id": id, "part": (table == "crossing").then_some(&row["part"])})),
                };
                events.extend((before.is_some() || !deletes).then(|| Event {
                    table,
                    before,
                    after: (!deletes).then_some(row),
                }));
            }
        }
        events
    };
    (0..4).map(round).collect()
}

fn options(parts: [&str; 2]) -> Vec<&str> {
    parts.iter().flat_map(|part| part.split_whitespace()).collect()
}

fn for_java(lake: &Lake, what: &str, events: &[Event]) -> Vec<Value> {
    let step = |&(table, key, parts, _): &(&str, &str, [&str; 2], Feed)| {
        let rows =
            events.iter().filter(|event| event.table == table).flat_map(|event| match (&event.before, &event.after) {
                (Some(old), Some(new)) => vec![json!(["-U", old]), json!(["+U", new])],
                (Some(old), None) => vec![json!(["-D", old])],
                (None, new) => vec![json!(["+I", new])],
            });
        let columns = json!({
            "id": "BIGINT", "part": "STRING", "ts": "BIGINT", "total": "BIGINT", "note": "STRING", "flag": "BOOLEAN",
            "tags": {"type": "ARRAY", "element": "STRING"}, "dict": {"type": "MAP", "key": "STRING", "value": "STRING"},
        });
        let key = Vec::from_iter(key.split_terminator(','));
        json!({"do": what, "warehouse": lake.warehouse, "table": table, "rows": Vec::from_iter(rows), "columns": columns, "key": key, "options": options(parts)})
    };
    CASES.iter().map(step).collect()
}

fn sync(lake: &Lake, events: &[Event], flags: &[String]) {
    lake.append(
        "in.jsonl",
        events.iter().map(|Event { table, before, after }| {
            let op = if after.is_none() {
                "d"
            } else if before.is_some() {
                "u"
            } else {
                "c"
            };
            json!({"op": op, "before": before, "after": after, "source": {"db": "shop", "table": table}})
        }),
    );
    let keys = CASES.iter().map(|(table, key, ..)| format!("--primary-key=shop.{table}:{key}"));
    lake.sync("in.jsonl", &Vec::from_iter(Vec::from_iter(keys).iter().chain(flags).map(String::as_str)));
}

/// Formats a value as the Java reader prints it.
fn as_texts(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(as_texts).collect(),
        Value::Object(entries) => BTreeMap::from_iter(entries.clone()).into_iter().collect(),
        Value::Null | Value::String(_) => value.clone(),
        other => other.to_string().into(),
    }
}

fn in_columns(row: &Value) -> Value {
    COLUMNS.iter().map(|column| as_texts(&row[column])).collect()
}

fn read_by_inlet(lake: &Lake) -> Vec<Vec<Value>> {
    let query =
        Vec::from_iter(CASES.iter().map(|(table, ..)| format!("SELECT '{table}' AS name, * FROM shop.{table}")))
            .join(" UNION ALL ");
    let rows: Vec<Value> =
        lake.try_sql(&query, "jsonl").assert_success().stdout.lines().map(|line| line.parse().unwrap()).collect();
    CASES.iter().map(|(table, ..)| rows.iter().filter(|row| row["name"] == *table).map(in_columns).collect()).collect()
}

#[track_caller]
fn assert_same(what: &str, found: &[Vec<Value>], expected: &[Vec<Value>]) {
    let sorted = |rows: &[Value]| {
        let mut rows = Vec::from_iter(rows.iter().map(Value::to_string));
        rows.sort();
        rows
    };
    assert_eq!((found.len(), expected.len()), (CASES.len(), CASES.len()));
    for (((table, ..), found), expected) in CASES.iter().zip(found).zip(expected) {
        let (found, expected) = (sorted(found), sorted(expected));
        assert!(!expected.is_empty());
        assert_eq!(
            (found.len(), found.iter().zip(&expected).find(|(a, b)| a != b)),
            (expected.len(), None),
            "{what}: {table}"
        );
    }
}

/// The rows that a consumer has after these changes, each of which is a kind and a row.
fn folded(changes: impl IntoIterator<Item = Value>) -> Vec<String> {
    let mut rows = BTreeMap::new();
    for change in changes {
        let key = change[1][0].to_string();
        _ = if change[0].as_str().unwrap().starts_with('+') {
            rows.insert(key, change[1].to_string())
        } else {
            rows.remove(&key)
        };
    }
    rows.into_values().collect()
}

fn changes_by_inlet(lake: &Lake, table: &str) -> Vec<Value> {
    let lines = lake.run(&["changes", &lake.warehouse, &format!("shop.{table}")]).assert_success().stdout;
    let change = |event: Value| {
        if event["op"] == "d" {
            json!(["-D", in_columns(&event["before"])])
        } else {
            json!(["+U", in_columns(&event["after"])])
        }
    };
    lines.lines().map(|line| change(line.parse().unwrap())).collect()
}

#[test]
fn both_give_the_same_rows_and_changelogs_and_carry_on_each_others_tables() {
    let rounds = rounds(&mut StdRng::seed_from_u64(seed()));
    let (ours, theirs, reference) = (Lake::new(), Lake::new(), Lake::new());
    let write = |lake: &Lake, round: usize| for_java(lake, "write", &rounds[round]);
    let [create, read, compact] =
        ["create", "read", "compact"].map(|what| move |lake: &Lake| for_java(lake, what, &[]));
    let set = CASES.iter().flat_map(|(table, _, parts, _)| {
        options(*parts).into_iter().map(move |option| format!("--set=shop.{table}:{option}"))
    });
    let types = ["--set=inlet.type.tags=ARRAY<STRING>", "--set=inlet.type.dict=MAP<STRING,STRING>"].map(String::from);
    sync(&ours, &rounds[0], &Vec::from_iter(set.chain(types)));
    // The options now come from the tables.
    sync(&ours, &rounds[1], &[]);
    let after_two = read_by_inlet(&ours);

    let answers = java_paimon(
        &[
            create(&reference),
            write(&reference, 0),
            write(&reference, 1),
            read(&reference),
            read(&ours),
            create(&theirs),
            write(&theirs, 0),
            write(&theirs, 1),
            compact(&ours),
            write(&ours, 2),
            write(&reference, 2),
            read(&reference),
            write(&reference, 3),
            read(&reference),
        ]
        .concat(),
    );
    let [two, ours_by_java, three, four] = Vec::from_iter(answers.chunks(CASES.len()))[..] else { panic!() };
    assert_same("inlet reads its own", &after_two, two);
    assert_same("Java reads inlet's", ours_by_java, two);
    assert_same("inlet reads Java's", &read_by_inlet(&theirs), two);
    assert_same("Java has carried on", &read_by_inlet(&ours), three);

    sync(&ours, &rounds[3], &[]);
    theirs.table_command("fsck");
    theirs.table_command("compact");
    sync(&theirs, &rounds[2], &["--take-over".into()]);
    assert_same("inlet has carried on", &read_by_inlet(&theirs), three);

    let announcing = ["plain", "input", "vectors", "copy_on_write", "announced_totals", "groups", "first"];
    let changes = |lake: &Lake| {
        Vec::from_iter(announcing.map(|table| json!({"do": "changes", "warehouse": lake.warehouse, "table": table})))
    };
    let answers = java_paimon(
        &[write(&theirs, 3), read(&theirs), read(&ours), changes(&reference), changes(&ours), changes(&theirs)]
            .concat(),
    );
    let (rows, changelogs) = answers.split_at(2 * CASES.len());
    for (lake, by_java) in [&theirs, &ours].into_iter().zip(rows.chunks(CASES.len())) {
        assert_same("Java reads after both", by_java, four);
        assert_same("inlet reads after both", &read_by_inlet(lake), four);
        lake.table_command("fsck");
    }
    for (nth, table) in announcing.into_iter().enumerate() {
        let by_java = changelogs.iter().skip(nth).step_by(announcing.len()).cloned();
        let states =
            Vec::from_iter(by_java.chain([&ours, &theirs].map(|lake| changes_by_inlet(lake, table))).map(folded));
        assert!(!states[0].is_empty(), "{table}");
        states
            .iter()
            .enumerate()
            .for_each(|(reading, state)| assert_eq!(*state, states[0], "changelog {reading} of {table}"));
    }
}
