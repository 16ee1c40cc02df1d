//! Replays the cases of `tests/flink`, whose expected tables are those that Flink CDC wrote.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::support::{Engine, Lake, Reader, Server, output_of, project_path};

/// The intended differences from Flink CDC: the table, a JSON pointer into its `expected.json`, Flink's value, and
/// inlet's value.
const DIFFERENCES: [(&str, &str, &str, &str); 6] = [
    // From January 31 to April 15 there are two whole months. Flink subtracts the months' numbers.
    ("mysql_functions_flink_functions_times", "/rows/0/7", "3", "2"),
    // Flink converts a TINYINT(1) that holds 2 to `true`.
    (INTEGERS, "/columns/2", "tiny_1 BOOLEAN", "tiny_1 TINYINT"),
    (INTEGERS, "/rows/0/2", "true", "2"),
    (INTEGERS, "/rows/1/2", "true", "2"),
    (INTEGERS, "/rows/2/2", "false", "0"),
    (INTEGERS, "/rows/4/2", "false", "0"),
];
const INTEGERS: &str = "mysql_types_flink_types_integers";

fn play(case: &Path, name: &str, server: &Server, number: usize) -> Lake {
    let database = format!("flink_{}", name.split_once('-').unwrap().1.replace('-', "_"));
    let (mut lake, is_postgres) = (Lake::new(), server.engine == Engine::Postgres);
    if is_postgres {
        server.execute(&format!("CREATE DATABASE {database}"));
    }
    let execute = |file: &str| {
        output_of(&mut server.client(is_postgres.then_some(&database)), &fs::read_to_string(case.join(file)).unwrap())
    };
    execute("before.sql");
    lake.environment.extend([
        ("PORT", server.port.to_string()),
        ("USERNAME", if is_postgres { "admin" } else { "root" }.into()),
        ("PASSWORD", String::new()),
        ("WAREHOUSE", lake.warehouse.clone()),
        ("SERVER_ID", (5400 + number).to_string()),
        ("SLOT", database.clone()),
    ]);
    if case.join("between.sql").exists() {
        // The binlog's times are whole seconds.
        let second = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + 1;
        let status = server.execute("SHOW BINARY LOG STATUS");
        lake.environment.extend(["BINLOG_FILE", "BINLOG_POS"].into_iter().zip(status.split('\t').map(String::from)));
        lake.environment.push(("START_MILLIS", format!("{second}000")));
        std::thread::sleep(Duration::from_secs(1));
        execute("between.sql");
    }
    let file = case.join("pipeline.yaml");
    let run = || lake.run(&["run", file.to_str().unwrap(), "--once"]);
    println!("{name}:\n{}", run().assert_success().stderr);
    execute("after.sql");
    match case.join("stops").exists() {
        true => run().assert_failure(1, "is `exception`", "evolve"),
        false => println!("{}", run().assert_success().stderr),
    }
    lake
}

fn describe(lake: &Lake, table: &str) -> Value {
    let spelled = |(name, kind): (String, String)| match kind.strip_prefix("ARRAY ") {
        Some(element) => format!("{name} ARRAY<{element}>"),
        None => format!("{name} {kind}"),
    };
    let schema = lake.metadata(table, "schema").pop().unwrap();
    json!({
        "columns": Vec::from_iter(lake.columns(table).into_iter().map(spelled)),
        "primary_keys": schema["primaryKeys"],
        "partition_keys": schema["partitionKeys"],
    })
}

fn in_order(rows: &[Value]) -> Vec<String> {
    let mut rows = Vec::from_iter(rows.iter().map(Value::to_string));
    rows.sort();
    rows
}

fn agree_with_flink(prefix: &str, server: Arc<Server>) {
    // All tables are symlinked into one warehouse, so that each reader has to start only once.
    let (all, mut lakes, mut tables, mut faults) = (Lake::new(), Vec::new(), Vec::new(), Vec::new());
    fs::create_dir_all(all.table_folder("all.")).unwrap();
    for (number, case) in
        fs::read_dir(project_path("tests/flink/cases")).unwrap().map(|entry| entry.unwrap().path()).enumerate()
    {
        let Some(name) = case.file_name().unwrap().to_str().filter(|name| name.starts_with(prefix)) else { continue };
        let lake = play(&case, name, &server, number);
        // The other cases lack rows on purpose, so `verify` would fail on them.
        if !case.join("between.sql").exists() && !case.join("stops").exists() && !name.ends_with("latest-offset") {
            let verified = lake.run(&["verify", case.join("pipeline.yaml").to_str().unwrap()]);
            // `lenient` leaves the new name of a renamed column empty in the older rows.
            let is_right = match name.contains("lenient") {
                true => verified.code == Some(1) && verified.stdout.contains("id=1: differs in remark\n"),
                false => verified.code == Some(0),
            };
            faults.extend((!is_right).then(|| format!("{name}\n{}{}", verified.stdout, verified.stderr)));
        }
        let expected: Value = serde_json::from_slice(&fs::read(case.join("expected.json")).unwrap()).unwrap();
        let names = Vec::from_iter(
            lake.table_command("list").lines().skip(2).map(|line| line.split(' ').next().unwrap().to_owned()),
        );
        assert_eq!(Vec::from_iter(&names), Vec::from_iter(expected.as_object().unwrap().keys()), "{name}");
        for table in names {
            let link = format!("{name}_{table}").replace(['-', '.'], "_");
            std::os::unix::fs::symlink(lake.table_folder(&table), all.table_folder(&format!("all.{link}"))).unwrap();
            tables.push((link, describe(&lake, &table), expected[&table].clone()));
        }
        lakes.push(lake);
    }
    assert!(lakes.len() >= 6);
    let requests = Vec::from_iter(tables.iter().map(|(link, ..)| (link.as_str(), None)));
    let [mut java, python, rust] =
        [Reader::Java, Reader::Python, Reader::Rust].map(|reader| reader.read(&all, "all", &requests));
    for (nth, (link, mut found, mut expected)) in tables.iter().cloned().enumerate() {
        for (_, place, flinks, ours) in DIFFERENCES.into_iter().filter(|difference| difference.0 == link) {
            assert_eq!(std::mem::replace(expected.pointer_mut(place).unwrap(), ours.into()), flinks);
        }
        // Flink has no `_unfit` column, where inlet keeps the original text of values that their type cannot hold.
        if found["columns"].as_array_mut().unwrap().pop_if(|last| *last == "_unfit STRING").is_some() {
            java[nth].iter_mut().for_each(|row| drop(row.as_array_mut().unwrap().pop()));
        }
        let rows = in_order(expected.as_object_mut().unwrap().shift_remove("rows").unwrap().as_array().unwrap());
        if (&found, in_order(&java[nth])) != (&expected, rows.clone()) {
            faults.push(format!("{link}\n inlet: {found} {:?}\n Flink: {expected} {rows:?}", in_order(&java[nth])));
        }
        // The Python and Rust readers format some values differently, so only their row counts are compared.
        assert_eq!([python[nth].len(), rust[nth].len()], [java[nth].len(); 2], "{link}");
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn mysql_pipelines_give_flinks_tables() {
    agree_with_flink("mysql-", Server::shared_mysql());
}

#[test]
fn postgres_pipelines_give_flinks_tables() {
    agree_with_flink("postgres-", Server::shared_postgres());
}
