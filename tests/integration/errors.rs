//! Each mistake gives one error with its cause and its remedy, and leaves the lake at its last checkpoint.

use std::collections::BTreeMap;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Database, Lake, Outcome, PASSWORD, Reader, Server, assert_mirrors, free_port};

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths
        .flat_map(
            |path| if path.is_dir() { contents(&path) } else { [(path.clone(), std::fs::read(path).unwrap())].into() },
        )
        .collect()
}

fn synced(database: &Database) -> Lake {
    let lake = Lake::new();
    database.execute("CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t VALUES (1);");
    lake.sync(&database.url(), &[]);
    database.execute("INSERT INTO t VALUES (2);");
    lake
}

#[test]
fn a_wrong_url_or_password_changes_nothing() {
    for database in [Database::postgres(), Database::mysql()] {
        let (lake, url) = (synced(&database), database.url());
        let (before, port) = (contents(lake.warehouse.as_ref()), format!(":{}/", database.server.port));
        assert!(!before.values().any(|bytes| String::from_utf8_lossy(bytes).contains(PASSWORD)));

        let denied = if database.is_postgres() { "password authentication failed" } else { "Access denied" };
        lake.try_sync(&url.replace(PASSWORD, &format!("{PASSWORD}/x")), &[]).assert_failure(1, denied, "password");
        lake.try_sync(&url.replace(&format!(":{PASSWORD}"), ""), &[]).assert_failure(1, "password", "password");
        lake.try_sync(&url.replace(&port, &format!(":{}/", free_port())), &[]).assert_failure(
            1,
            "cannot connect",
            "the port",
        );
        lake.try_sync(&format!("{url}x"), &[]).assert_failure(1, &format!("{}x", database.name), "database");
        lake.try_sync(&url.replace(&port, ":port/"), &[]).assert_failure(2, "invalid port", "user:password@host");
        lake.try_sync(&format!("x{url}"), &[]).assert_failure(2, "sources are not supported", "mysql://");
        lake.try_sync(&url.replace("://", ":/"), &[]).assert_failure(1, "cannot read", "URL");
        lake.try_sync(&format!("{url}?pool=3"), &[]).assert_failure(2, "`pool`", "sslmode");
        assert_eq!(lake.run(&["status", &lake.warehouse, &url]).code, Some(2));

        assert!(contents(lake.warehouse.as_ref()) == before);
        lake.sync(&url, &[]);
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
    }
}

#[test]
fn a_missing_postgres_privilege_is_named() {
    let database = Database::postgres();
    let (lake, user) = (synced(&database), &database.name);
    let fails = |breaking: &str, cause: &str, remedy: &str, rows: &str| {
        database.execute_as_admin(breaking);
        lake.try_sync(&database.url(), &[]).assert_failure(1, cause, remedy);
        assert_eq!(lake.sql("SELECT * FROM public.t ORDER BY 1"), rows);
    };
    fails(
        &format!("ALTER ROLE {user} NOREPLICATION"),
        "permission denied",
        &format!("ALTER ROLE \"{user}\" REPLICATION"),
        "1",
    );
    // A table that the user may not read fails alone, and the others go on.
    fails(
        &format!("ALTER ROLE {user} REPLICATION; CREATE TABLE other (id INT PRIMARY KEY)"),
        "public.other",
        "GRANT SELECT",
        "1 2",
    );
    database.execute_as_admin(&format!("GRANT SELECT ON other TO {user}"));
    lake.sync(&database.url(), &[]);

    database.execute_as_admin(&format!("ALTER DATABASE {user} OWNER TO admin"));
    Lake::new().try_sync(&database.url(), &[]).assert_failure(
        1,
        "cannot create a publication",
        "GRANT CREATE ON DATABASE",
    );
    assert_eq!(
        database.execute_as_admin("SELECT count(*) FROM pg_replication_slots WHERE database = current_database()"),
        "1"
    );
}

#[test]
fn a_missing_mysql_privilege_is_named() {
    let database = Database::mysql();
    let (lake, user) = (synced(&database), &database.name);
    for (privilege, scope) in
        [("REPLICATION SLAVE", "*.*"), ("REPLICATION CLIENT", "*.*"), ("SELECT", &format!("{user}.*"))]
    {
        database.execute(&format!("REVOKE {privilege} ON {scope} FROM {user}"));
        lake.try_sync(&database.url(), &[]).assert_failure(1, "Access denied", privilege);
        assert_eq!(lake.sql(&format!("SELECT * FROM {user}.t")), "1");
        database.execute(&format!("GRANT {privilege} ON {scope} TO {user}"));
    }
}

#[test]
fn a_server_without_a_logical_log_is_refused() {
    let lake = Lake::new();
    lake.try_sync(&Database::new(Server::postgres(&[])).url(), &[]).assert_failure(
        1,
        "wal_level is replica",
        "wal_level = logical",
    );
    lake.try_sync(&Database::new(Server::mysql(&["--skip-log-bin"])).url(), &[]).assert_failure(
        1,
        "binary log is off",
        "skip-log-bin",
    );
    assert!(!Path::new(&lake.warehouse).exists());
}

#[test]
fn an_unwritable_warehouse_is_named() {
    let lake = Lake::new();
    lake.write("in.jsonl", "{\"id\": 1}\n");
    lake.run(&["sync", "in.jsonl", "in.jsonl/lake", "--once"]).assert_failure(1, "in.jsonl/lake", "may write");

    lake.sync("in.jsonl", &["--primary-key", "id"]);
    lake.write("in.jsonl", "{\"id\": 1}\n{\"id\": 2}\n");
    let before = contents(lake.warehouse.as_ref());
    let journal = Path::new(&lake.warehouse).join("_inlet/in");
    let set_mode = |path: &Path, mode| std::fs::set_permissions(path, PermissionsExt::from_mode(mode)).unwrap();
    set_mode(&journal, 0o555);
    set_mode(lake.folder.path(), 0o755);
    // File permissions do not apply to root, so root runs a copy of the program as another user.
    let program = lake.folder.path().join("inlet");
    assert!(Command::new("cp").arg(env!("CARGO_BIN_EXE_inlet")).arg(&program).status().unwrap().success());
    let mut command = Command::new(program);
    if journal.metadata().unwrap().uid() == 0 {
        command.uid(65534);
    }
    Outcome::from_command(command.args(["sync", "in.jsonl", "lake", "--once"]).current_dir(&lake.folder), "")
        .assert_failure(1, "Permission denied", "may write");
    set_mode(&journal, 0o755);
    assert!(contents(lake.warehouse.as_ref()) == before);
}

#[test]
fn a_fault_in_a_pipeline_file_names_its_line() {
    let lake = Lake::new();
    let good = "source:\n  type: mysql\n  hostname: 127.0.0.1\n  username: me\n  tables: shop.\\.*\n\
                sink:\n  type: paimon\n  catalog.properties.warehouse: lake\n  table.properties.bucket: 2\n\
                pipeline:\n  parallelism: 2\n";
    for (right, wrong, cause, remedy) in [
        ("hostname", "hostnme", "line 3: the source key `hostnme`", "`hostname`"),
        ("tables", "tabels", "line 5: the source key `tabels`", "`tables`"),
        ("parallelism", "paralelism", "line 11: the pipeline key `paralelism`", "`parallelism`"),
        ("pipeline:", "pipline:", "line 10: the block `pipline`", "`pipeline`"),
        ("bucket", "buckets", "line 9: the table option `buckets`", "`bucket`"),
        ("bucket: 2", "merge-engine: last-row", "line 9: table option `merge-engine`", "remove"),
        ("paimon", "doris", "line 7: `type`: `doris` is not supported", "correct"),
        ("pipeline:\n", "route:\n  - source-table: a.b\npipeline:\n", "line 11: the route block has no", "`sink-table"),
        ("  username", "\tusername", "line 4", "indent with spaces"),
    ] {
        lake.write("p.yaml", &good.replace(right, wrong));
        lake.run(&["run", "p.yaml"]).assert_failure(2, &format!("p.yaml, {cause}"), remedy);
    }
    assert!(!Path::new(&lake.warehouse).exists());
}

#[test]
fn a_broken_json_line_is_named_and_can_be_corrected() {
    let lake = Lake::new();
    lake.write("in.jsonl", "{\"id\": 1}\n");
    lake.sync("in.jsonl", &["--primary-key", "id"]);
    for (line, cause) in [
        ("{\"id\": 3,", "not a valid JSON object"),
        ("[3]", "not a valid JSON object"),
        ("{\"id\": null}", "the row has no value for `id`"),
        ("{\"id\": \"3\"}", "the key column id has held numbers"),
    ] {
        lake.write("in.jsonl", &format!("{{\"id\": 1}}\n{{\"id\": 2}}\n\n{line}\n{{\"id\": 4}}\n"));
        lake.try_sync("in.jsonl", &[]).assert_failure(1, &format!("in.jsonl, line 4: {cause}"), "correct");
        assert_eq!(lake.sql("SELECT * FROM default.in"), "1");
    }
    lake.write("in.jsonl", "{\"id\": 1}\n{\"id\": 2}\n");
    lake.sync("in.jsonl", &[]);
    assert_eq!(lake.sql("SELECT * FROM default.in ORDER BY id"), "1 2");
}
