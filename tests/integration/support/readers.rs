//! Compares a source with what inlet and Apache's readers find in the lake.

use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;

use super::reader_pool::ReaderPool;
use super::{Database, Lake, ViewReader, assert_never_diverged, output_of, project_path, tool_path};

#[derive(Clone, Copy, Debug)]
pub enum Reader {
    Inlet,
    Python,
    Rust,
    Java,
    View(ViewReader),
}

/// A table to read, and an optional filter: a column and the value that it must have.
type Request<'a> = (&'a str, Option<(&'a str, &'a str)>);

/// The folder of the Java programs' classes, compiled once.
static JAVA_CLASSES: LazyLock<&str> = LazyLock::new(|| {
    let (folder, jars) = (concat!(env!("CARGO_TARGET_TMPDIR"), "/java"), tool_path("paimon/*"));
    let mut javac = Command::new("javac");
    output_of(
        javac.args(["-proc:none", "-d", folder, "-cp"]).arg(&jars).args(
            ["AskCatalog", "ReadTables", "WorkOnTables"]
                .map(|name| project_path(&format!("tests/readers/{name}.java"))),
        ),
        "",
    );
    folder
});

fn java(class: &str) -> Command {
    java_with(class, &["paimon"])
}

/// The jars of `tools` are on the class path.
fn java_with(class: &str, tools: &[&str]) -> Command {
    let jars = String::from_iter(tools.iter().map(|tool| format!(":{}/*", tool_path(tool).display())));
    let (mut command, classes) = (Command::new("java"), format!("{}{jars}", *JAVA_CLASSES));
    command.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Duser.timezone=UTC", "-cp", &classes, class]);
    command
}

fn python(library: &str) -> Command {
    let mut command = Command::new(tool_path("python/bin/python"));
    command.arg(project_path("tests/readers/read_tables.py")).arg(library);
    command
}

/// Runs steps with Java Paimon, in the format that `WorkOnTables.java` describes. Returns the rows of each read step.
pub fn java_paimon(steps: &[Value]) -> Vec<Vec<Value>> {
    let answers =
        output_of(&mut java("WorkOnTables"), &String::from_iter(steps.iter().map(|step| format!("{step}\n"))));
    answers.lines().map(|rows| serde_json::from_str(rows).unwrap()).collect()
}

/// A program that reaches tables through one of Paimon's catalogs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CatalogClient {
    Java,
    OldestJava,
    /// Java Paimon with the client of a Hive metastore.
    JavaWithHive,
    Python,
}

impl CatalogClient {
    /// The clients of a REST catalog.
    pub const ALL: [Self; 3] = [Self::Java, Self::OldestJava, Self::Python];

    /// Sends a request, in the format that `AskCatalog.java` describes, to the catalog that has these options.
    pub fn ask(self, options: &Value, request: &Value) -> Value {
        static POOLS: [ReaderPool; 4] = [const { ReaderPool::new() }; 4];
        let command = || match self {
            Self::Java => java("AskCatalog"),
            Self::OldestJava => java_with("AskCatalog", &["paimon-oldest"]),
            Self::JavaWithHive => java_with("AskCatalog", &["paimon", "hive-clients"]),
            Self::Python => {
                let mut command = Command::new(tool_path("python/bin/python"));
                command.arg(project_path("tests/readers/ask_catalog.py")).env("NO_PROXY", "127.0.0.1");
                command
            }
        };
        POOLS[self as usize].run_requests(command, &options.to_string(), &request.to_string()).parse().unwrap()
    }
}

impl Reader {
    pub const ALL: [Reader; 4] = [Reader::Inlet, Reader::Python, Reader::Rust, Reader::Java];

    /// The rows for each request, as arrays of text.
    pub fn read(self, lake: &Lake, database: &str, requests: &[Request]) -> Vec<Vec<Value>> {
        let line = |(table, filter): &Request| {
            let filter = filter.map(|(column, value)| format!("\t{column}\t{value}")).unwrap_or_default();
            format!("{database}\t{table}{filter}\n")
        };
        static POOLS: [ReaderPool; 3] = [const { ReaderPool::new() }; 3];
        let ([pypaimon, rust, jvm], lines) = (&POOLS, String::from_iter(requests.iter().map(line)));
        let answers = match self {
            Self::Inlet => return requests.iter().map(|request| query(lake, database, *request)).collect(),
            Self::View(reader) => reader.run_requests(lake, &lines),
            Self::Python => pypaimon.run_requests(|| python("pypaimon"), &lake.warehouse, &lines),
            Self::Rust => rust.run_requests(|| python("pypaimon-rust"), &lake.warehouse, &lines),
            Self::Java => jvm.run_requests(|| java("ReadTables"), &lake.warehouse, &lines),
        };
        answers.lines().map(|rows| serde_json::from_str(rows).unwrap()).collect()
    }
}

fn query(lake: &Lake, database: &str, (table, filter): Request) -> Vec<Value> {
    let columns = lake.columns(&format!("{database}.{table}"));
    let selected = columns.iter().enumerate().map(|(index, (name, kind))| {
        let (array, plain) = kind.strip_prefix("ARRAY ").map_or((false, kind.as_str()), |element| (true, element));
        let target = match plain.split(['(', ' ']).next().unwrap() {
            "DATE" => "Int32",
            "TIMESTAMP" => "Int64",
            "BYTES" => "Binary",
            _ => "Utf8",
        };
        let target = if array { format!("List({target})") } else { target.to_owned() };
        format!("arrow_cast(\"{}\", '{target}') AS c{index}", name.replace('"', "\"\""))
    });
    let condition = filter.map(|(column, value)| format!("WHERE {column} = '{value}'")).unwrap_or_default();
    let sql = format!("SELECT {} FROM \"{database}\".\"{table}\" {condition}", Vec::from_iter(selected).join(", "));
    let values = |line| serde_json::from_str::<serde_json::Map<_, _>>(line).unwrap().into_values().collect();
    lake.try_sql(&sql, "jsonl").assert_success().stdout.lines().map(values).collect()
}

/// Normalizes the text of numbers, because each language prints floats differently.
fn normalize(value: &Value, kind: &str) -> Value {
    match (value, kind.trim_start_matches("ARRAY ")) {
        (Value::Array(items), _) => items.iter().map(|item| normalize(item, kind)).collect(),
        (Value::Number(number), _) => number.to_string().into(),
        (Value::String(text), "FLOAT") => format!("{:?}", text.parse::<f64>().unwrap() as f32).into(),
        (Value::String(text), "DOUBLE") => format!("{:?}", text.parse::<f64>().unwrap()).into(),
        _ => value.clone(),
    }
}

fn sorted(rows: &[Value], columns: &[(String, String)]) -> Vec<String> {
    let row = |row: &Value| {
        assert_eq!(row.as_array().unwrap().len(), columns.len());
        Value::from_iter(columns.iter().enumerate().map(|(index, (_, kind))| normalize(&row[index], kind))).to_string()
    };
    let mut rows: Vec<String> = rows.iter().map(row).collect();
    rows.sort();
    rows
}

#[track_caller]
fn compare(lake: &Lake, database: &Database, readers: &[Reader], requests: &[Request]) {
    let expected = requests.iter().map(|(table, filter)| {
        let columns = lake.columns(&format!("{}.{table}", database.lake_name()));
        assert_eq!(
            Vec::from_iter(columns.iter().map(|(name, _)| name.clone()).filter(|name| name != "_unfit")),
            database.columns(table),
            "columns of {table}"
        );
        let mut rows = database.rows(table, &columns);
        if let Some((column, value)) = filter {
            rows.retain(|row| row[columns.iter().position(|(name, _)| name == column).unwrap()] == *value);
        }
        (sorted(&rows, &columns), columns)
    });
    let expected: Vec<_> = expected.collect();
    for reader in readers {
        let answers = reader.read(lake, database.lake_name(), requests);
        assert_eq!(answers.len(), requests.len());
        for ((request, (source, columns)), rows) in requests.iter().zip(&expected).zip(answers) {
            let found = sorted(&rows, columns);
            let only_in = |rows: &[String], other_rows: &[String]| {
                Vec::from_iter(
                    rows.iter()
                        .filter(|row| other_rows.binary_search(row).is_err())
                        .take(2)
                        .map(|row| format!("{row:.3000}")),
                )
                .join("\n")
            };
            assert!(
                found == *source,
                "{reader:?} reads {} rows of {request:?}, the source has {}\nonly in the source:\n{}\nonly in the lake:\n{}",
                found.len(),
                source.len(),
                only_in(source, &found),
                only_in(&found, source)
            );
        }
    }
}

/// Asserts that the lake has exactly the source's tables, each with the source's columns and rows.
#[track_caller]
pub fn assert_mirrors(lake: &Lake, database: &Database, readers: &[Reader]) {
    let (tables, status) = (database.tables(), lake.status());
    let listed = status["tables"].as_array().unwrap().iter().filter(|table| table["state"] != "dropped");
    let listed: Vec<String> = listed
        .map(|table| format!("{} {}", table["name"].as_str().unwrap(), table["state"].as_str().unwrap()))
        .collect();
    assert_eq!(listed, Vec::from_iter(tables.iter().map(|table| format!("{}.{table} current", database.lake_name()))));
    compare(lake, database, readers, &Vec::from_iter(tables.iter().map(|table| (table.as_str(), None))));
}

/// Asserts that each reader finds the `expected` rows, in any order. Each row is an array of strings.
#[track_caller]
pub fn assert_rows(lake: &Lake, table: &str, readers: &[Reader], expected: &[Value]) {
    let (columns, (database, table)) = (lake.columns(table), table.split_once('.').unwrap());
    let expected = sorted(expected, &columns);
    for reader in readers {
        let found = sorted(&reader.read(lake, database, &[(table, None)]).remove(0), &columns);
        let difference = found.iter().zip(&expected).find(|(found, expected)| found != expected);
        assert_eq!((found.len(), difference), (expected.len(), None), "{reader:?} reads {table}");
    }
}

/// Asserts that filtered reads of the lake match the source. Each filter is a table, a column and a value.
#[track_caller]
pub fn assert_filtered_equal(lake: &Lake, database: &Database, readers: &[Reader], filters: &[[&str; 3]]) {
    compare(
        lake,
        database,
        readers,
        &Vec::from_iter(filters.iter().map(|[table, column, value]| (*table, Some((*column, *value))))),
    );
}

/// Runs `sql`, syncs, and compares the lake with the source. Returns whether the run copied a table again or went back
/// to a checkpoint.
#[track_caller]
pub fn causes_recopy(lake: &Lake, database: &Database, sql: &str) -> bool {
    database.execute(sql);
    let log = lake.sync(&database.url(), &[]);
    println!("{log}");
    assert_never_diverged(&log);
    assert_mirrors(lake, database, &[Reader::Inlet]);
    log.repeated_work()
}
