//! A reference model of each merge engine, which applies one change at a time. It also generates random changes that
//! are valid for each engine.

use std::collections::BTreeMap;

use rand::RngExt;
use rand::rngs::StdRng;
use serde_json::{Value, json};

use super::{Row, row};
use crate::changelog::RowKind::{self, Before, Delete, Insert, Update};

pub const COLUMNS: &str = "id BIGINT, part STRING, op STRING, ts BIGINT, ts2 BIGINT, total BIGINT, factor BIGINT, seen STRING, \
     low BIGINT, high BIGINT, first BIGINT, earliest BIGINT, last BIGINT, note INT, log STRING, every BOOLEAN, some BOOLEAN, \
     bag ARRAY<BIGINT>, bunch ARRAY<BIGINT>, dict STRING";
const AGGREGATES: [(&str, &str); 13] = [
    ("total", "sum"),
    ("factor", "product"),
    ("seen", "count"),
    ("last", "last_value"),
    ("bag", "collect"),
    ("bunch", "collect"),
    ("dict", "merge_map"),
    ("low", "min"),
    ("high", "max"),
    ("log", "listagg"),
    ("every", "bool_and"),
    ("some", "bool_or"),
    ("earliest", "first_non_null_value"),
];
/// How many of the first entries of `AGGREGATES` support retraction.
const RETRACTABLE: usize = 7;
const KEY_COUNT: i64 = 40;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Deduplicate,
    IgnoreDelete,
    SequenceField,
    RowKindField,
    FirstRow,
    PartialUpdate,
    PartialUpdateRemoving,
    SequenceGroups,
    SequenceGroupsRemoving,
    Aggregation,
    AggregationRemoving,
    WithoutKey,
}

use Engine::*;

impl Engine {
    pub const WITH_KEY: [Self; 11] = [
        Deduplicate,
        IgnoreDelete,
        SequenceField,
        RowKindField,
        FirstRow,
        PartialUpdate,
        PartialUpdateRemoving,
        SequenceGroups,
        SequenceGroupsRemoving,
        Aggregation,
        AggregationRemoving,
    ];

    pub fn options(self) -> String {
        let groups = "merge-engine=partial-update fields.ts.sequence-group=note,total fields.total.aggregate-function=sum fields.ts2.sequence-group=last";
        let aggregates = |count: usize| {
            let option = |(nth, (column, function))| {
                format!(
                    " fields.{column}.aggregate-function={function} fields.{column}.ignore-retract={}",
                    nth >= RETRACTABLE
                )
            };
            format!(
                "merge-engine=aggregation fields.bunch.distinct=true{}",
                String::from_iter(AGGREGATES.into_iter().take(count).enumerate().map(option))
            )
        };
        match self {
            Deduplicate | WithoutKey => String::new(),
            IgnoreDelete => "ignore-delete=true".into(),
            SequenceField => "sequence.field=ts".into(),
            RowKindField => "rowkind.field=op".into(),
            FirstRow => "merge-engine=first-row ignore-delete=true".into(),
            PartialUpdate => "merge-engine=partial-update ignore-delete=true".into(),
            PartialUpdateRemoving => "merge-engine=partial-update partial-update.remove-record-on-delete=true".into(),
            SequenceGroups => groups.into(),
            SequenceGroupsRemoving => format!("{groups} partial-update.remove-record-on-sequence-group=ts"),
            Aggregation => {
                aggregates(13) + " fields.first.aggregate-function=first_value fields.first.ignore-retract=true"
            }
            // `first_non_null_value` is omitted, because Paimon's readers do not reset a first value after a delete.
            AggregationRemoving => aggregates(12) + " aggregation.remove-record-on-delete=true",
        }
    }

    pub fn replaces_rows(self) -> bool {
        matches!(self, Deduplicate | IgnoreDelete | SequenceField | RowKindField | WithoutKey)
    }

    fn function(self, column: &str) -> &'static str {
        match (self, column) {
            (Aggregation, "first") => "first_value",
            (AggregationRemoving, "earliest") => "",
            _ => AGGREGATES.iter().find(|(name, _)| *name == column).map_or("", |(_, function)| function),
        }
    }
}

pub struct Model {
    engine: Engine,
    /// Whether a key may move between partitions.
    keys_change_partition: bool,
    is_partitioned: bool,
    pub rows: BTreeMap<i64, Row>,
    /// For each key, the rows that the source has inserted and may still retract.
    source_rows: BTreeMap<i64, Vec<Row>>,
    /// The minimum sequence value for new rows of each removed key. Compaction forgets the sequence value of a removed
    /// row, so later rows must not have a lower one.
    min_sequences: BTreeMap<i64, i64>,
    /// The columns that have been added.
    pub added_columns: Vec<String>,
}

fn number(row: &Row, column: &str) -> Option<i64> {
    row.get(column).and_then(Value::as_i64)
}

impl Model {
    pub fn new(engine: Engine, is_partitioned: bool, keys_change_partition: bool) -> Self {
        Self {
            engine,
            keys_change_partition,
            is_partitioned,
            rows: BTreeMap::new(),
            source_rows: BTreeMap::new(),
            min_sequences: BTreeMap::new(),
            added_columns: Vec::new(),
        }
    }

    pub fn clear(&mut self) {
        (self.rows, self.source_rows) = Default::default();
    }

    pub fn add_column(&mut self, name: &str, default: Option<i64>) {
        self.added_columns.push(name.into());
        let sources = self.source_rows.values_mut().flatten().filter(|_| self.engine.replaces_rows());
        self.rows
            .values_mut()
            .chain(sources)
            .for_each(|row| row.extend(default.map(|value| (name.into(), value.into()))));
    }

    pub fn expected(&self) -> Vec<Row> {
        if self.engine == WithoutKey {
            self.source_rows.values().flatten().cloned().collect()
        } else {
            self.rows.values().cloned().collect()
        }
    }

    pub fn random_row(&self, id: i64, random: &mut StdRng) -> Row {
        let mut small = || random.random_range(0..5i64);
        let floor = self.min_sequences.get(&id).copied().unwrap_or(0);
        let mut fresh = row(json!({
            "ts": floor + small(), "ts2": small(), "total": small() - 2, "factor": ([1, 2, 6, -1, 3][small() as usize]), "seen": "x",
            "low": small(), "high": small(), "first": small(), "earliest": small(), "last": small(), "note": small(),
            "log": small().to_string(), "every": small() > 0, "some": small() == 0, "bag": [small(), small()], "bunch": [small()],
            "dict": {small().to_string(): small().to_string()},
        }));
        fresh.extend(self.added_columns.iter().map(|name| (name.clone(), small().into())));
        let part = if self.keys_change_partition { small() } else { id } % 3;
        fresh.retain(|name, _| {
            small() > 0 || (name == "ts" && (self.engine == SequenceField || self.min_sequences.contains_key(&id)))
        });
        if !matches!(self.engine, Aggregation | AggregationRemoving) {
            fresh.remove("dict");
        }
        // If a key has only one record, Paimon returns the columns of a sequence group even if its sequence is NULL.
        for (sequence, guarded) in [("ts", "note"), ("ts", "total"), ("ts2", "last")] {
            if matches!(self.engine, SequenceGroups | SequenceGroupsRemoving) && !fresh.contains_key(sequence) {
                fresh.remove(guarded);
            }
        }
        fresh.extend(row(json!({"id": id, "part": format!("p/{part}"), "op": "+I"})));
        fresh
    }

    /// Generates one random source event, applies it to the model, and returns its row changes.
    pub fn random_change(&mut self, random: &mut StdRng) -> Vec<(RowKind, Row)> {
        let id = random.random_range(0..KEY_COUNT);
        let (new, mut key) = (self.random_row(id, random), self.random_row(id, random));
        key.retain(|name, _| name == "id" || (name == "part" && !self.keys_change_partition));
        let given = self.source_rows.entry(id).or_default();
        let keeps_many = matches!(self.engine, Aggregation | AggregationRemoving | SequenceGroups | WithoutKey);
        let old = (!given.is_empty() && (!keeps_many || given.len() > 2 || random.random_bool(0.6)))
            .then(|| given.swap_remove(random.random_range(0..given.len())));
        let changes = match (old, random.random_range(0..4), self.engine) {
            (None, ..) => vec![(Insert, new)],
            (Some(_), 0, RowKindField) => vec![(Insert, new.into_iter().chain(row(json!({"op": "-D"}))).collect())],
            (Some(_), 0, Deduplicate) => vec![(Delete, key)],
            (Some(_), 0, SequenceField) if random.random() => vec![(Delete, key)],
            (Some(_), 0, SequenceField) => vec![(Delete, new)],
            (Some(_), 0, SequenceGroupsRemoving) => {
                vec![(Delete, key.into_iter().chain(new.into_iter().filter(|(name, _)| name == "ts")).collect())]
            }
            (Some(old), 0, _) => vec![(Delete, old)],
            (Some(old), _, WithoutKey) => vec![(Delete, old), (Insert, new)],
            (Some(_), _, SequenceGroupsRemoving) => vec![(Update, new)],
            (Some(old), ..) => vec![(Before, old), (Update, new)],
        };
        changes.iter().for_each(|(kind, row)| self.apply(*kind, row));
        changes
    }

    pub fn apply(&mut self, kind: RowKind, change: &Row) {
        let (id, engine) = (number(change, "id").unwrap(), self.engine);
        let kind = if change.get("op").is_some_and(|op| op == "-D") { Delete } else { kind };
        let (adds, stored) = (matches!(kind, Insert | Update), self.rows.remove(&id));
        self.source_rows.entry(id).or_default().extend(adds.then(|| change.clone()));
        let is_late = |column| stored.as_ref().is_some_and(|stored| number(change, column) < number(stored, column));
        let (late, stored_partition) =
            (is_late("ts"), stored.as_ref().filter(|_| self.is_partitioned).map(|stored| stored["part"].clone()));
        let merged = match (engine, kind) {
            (Aggregation, _) | (AggregationRemoving, Insert | Before | Update) => {
                Some(merge_aggregates(engine, stored, adds, change))
            }
            (SequenceGroupsRemoving, Delete) if change.contains_key("ts") && !late => None,
            (SequenceGroups | SequenceGroupsRemoving, _) => Some(merge_sequence_groups(stored, adds, change)),
            (_, Before) | (IgnoreDelete | FirstRow | PartialUpdate, Delete) => stored,
            (SequenceField, _) if late && change.contains_key("ts") => stored,
            (_, Delete) => {
                self.min_sequences
                    .insert(id, stored.and_then(|row| number(&row, "ts")).max(number(change, "ts")).unwrap_or(0));
                None
            }
            (FirstRow, _) => stored.or(Some(change.clone())),
            (PartialUpdate | PartialUpdateRemoving, _) => {
                Some(stored.into_iter().flatten().chain(change.clone()).collect())
            }
            _ => Some(change.clone()),
        };
        match merged {
            Some(mut merged) => {
                merged.extend(
                    stored_partition
                        .filter(|_| !engine.replaces_rows())
                        .map(|stored_partition| ("part".into(), stored_partition)),
                );
                self.rows.insert(id, merged);
            }
            None if engine == SequenceGroupsRemoving => {
                self.min_sequences.insert(id, number(change, "ts").unwrap());
            }
            None if engine == AggregationRemoving => drop(self.source_rows.remove(&id)),
            None => {}
        }
    }
}

fn merge_sequence_groups(stored: Option<Row>, adds: bool, change: &Row) -> Row {
    let Some(mut merged) = stored else { return change.clone() };
    for (sequence, guarded) in [("ts", "note"), ("ts2", "last")] {
        if change.contains_key(sequence) && number(change, sequence) >= number(&merged, sequence) {
            merged.insert(sequence.into(), change[sequence].clone());
            merged.remove(guarded);
            merged.extend(change.get(guarded).filter(|_| adds).map(|value| (guarded.into(), value.clone())));
        }
    }
    if let Some(amount) = number(change, "total").filter(|_| change.contains_key("ts")) {
        merged.insert(
            "total".into(),
            (number(&merged, "total").unwrap_or(0) + if adds { amount } else { -amount }).into(),
        );
    }
    let is_free = |name: &String| adds && !["ts", "ts2", "note", "last", "total"].contains(&name.as_str());
    merged.extend(change.clone().into_iter().filter(|(name, _)| is_free(name)));
    merged
}

fn merge_aggregates(engine: Engine, stored: Option<Row>, adds: bool, change: &Row) -> Row {
    let (is_first, mut merged) = (stored.is_none(), stored.unwrap_or_default());
    merged.remove("last");
    merged.entry("seen".into()).or_insert(0.into());
    for (column, new) in change {
        let (old, function) = (merged.remove(column), engine.function(column));
        let (held, given) = (old.as_ref().and_then(Value::as_i64), new.as_i64().unwrap_or(1));
        let (mut items, mut entries) = (
            old.iter().flat_map(Value::as_array).flatten().cloned().collect::<Vec<_>>(),
            old.iter().flat_map(Value::as_object).next().cloned().unwrap_or_default(),
        );
        let value = match (function, adds, old) {
            (_, _, _) if column == "id" => Some(new.clone()),
            ("sum" | "count", ..) => Some((held.unwrap_or(0) + if adds { given } else { -given }).into()),
            ("product", true, _) => Some((held.unwrap_or(1) * given).into()),
            ("product", false, _) => held.map(|held| (held / given).into()),
            ("collect", ..) => {
                for item in new.as_array().unwrap() {
                    match items.iter().position(|held| held == item) {
                        Some(index) if !adds => drop(items.remove(index)),
                        found if adds && (found.is_none() || column == "bag") => items.push(item.clone()),
                        _ => {}
                    }
                }
                Some(items.into())
            }
            ("merge_map", ..) => {
                for (key, value) in new.as_object().unwrap() {
                    _ = if adds { entries.insert(key.clone(), value.clone()) } else { entries.remove(key) };
                }
                Some(entries.into())
            }
            ("" | "last_value", ..) => adds.then(|| new.clone()),
            ("first_value", _, old) => {
                if is_first {
                    Some(new.clone())
                } else {
                    old
                }
            }
            (_, false, old) | ("first_non_null_value", _, old @ Some(_)) => old,
            ("min", _, Some(_)) => held.min(Some(given)).map(Value::from),
            ("max", _, Some(_)) => held.max(Some(given)).map(Value::from),
            ("listagg", _, Some(old)) => Some(format!("{},{}", old.as_str().unwrap(), new.as_str().unwrap()).into()),
            ("bool_and", _, Some(old)) => Some((old == true && *new == true).into()),
            ("bool_or", _, Some(old)) => Some((old == true || *new == true).into()),
            _ => Some(new.clone()),
        };
        merged.extend(value.map(|value| (column.clone(), value)));
    }
    merged
}
