//! `scan.startup.mode`: pipelines that start somewhere in the log, without a copy.

use crate::flink_types::{rows, run, try_run};
use crate::support::{Database, Engine, Event, Lake, Server};

const LATEST: &str = "scan.startup.mode: latest-offset";

fn at_offset(file: &str, offset: &str) -> String {
    format!(
        "specific-offset\n  scan.startup.specific-offset.file: {file}\n  scan.startup.specific-offset.pos: {offset}"
    )
}

#[test]
fn the_latest_offset_leaves_old_rows_out_until_one_is_needed() {
    for database in [Database::mysql_with_gtids(), Database::postgres()] {
        let lake = Lake::new();
        database.execute(
            "CREATE TABLE t (id INT PRIMARY KEY, a INT, b TEXT); INSERT INTO t VALUES (1, 0, 'x'), (2, 0, 'x'), (3, 0, 'x');",
        );
        if database.is_postgres() {
            database.execute("ALTER TABLE t ALTER b SET STORAGE EXTERNAL");
        }
        database.execute("UPDATE t SET b = REPEAT('x', 9000) WHERE id = 3");
        run(&lake, &database, &[LATEST]);
        assert_eq!(rows(&lake, &database, "t", "id"), [""; 0]);

        database.execute(
            "UPDATE t SET a = 1 WHERE id = 1; INSERT INTO t VALUES (4, 0, 'y');
             CREATE TABLE later (id INT PRIMARY KEY); INSERT INTO later VALUES (1);",
        );
        run(&lake, &database, &[LATEST]);
        assert_eq!(rows(&lake, &database, "t", "*"), ["1|1|x", "4|0|y"]);
        assert_eq!(rows(&lake, &database, "later", "*"), ["1"]);

        let partial = if database.is_postgres() { "" } else { "SET binlog_row_image = 'MINIMAL';" };
        database.execute(&format!("{partial} UPDATE t SET a = 1 WHERE id = 3"));
        let log = run(&lake, &database, &[LATEST]);
        assert!(log.has_diverged("t") && log.needed_recopies_of("t") > 0, "{log}");
        assert_eq!(rows(&lake, &database, "t", "id, a, length(b)"), ["1|1|1", "2|0|1", "3|1|9000", "4|0|1"]);
    }
}

#[test]
fn a_value_that_a_merge_engine_never_had_is_copied() {
    let (database, mut lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, a INT, b TEXT); ALTER TABLE t ALTER b SET STORAGE EXTERNAL;
         INSERT INTO t VALUES (1, 0, repeat('x', 9000));",
    );
    let file = lake.pipeline_file(&database, &[LATEST]);
    let yaml = std::fs::read_to_string(lake.folder.path().join(file)).unwrap();
    lake.write(file, &yaml.replacen("sink:\n", "sink:\n  table.properties.merge-engine: partial-update\n", 1));
    let sync = || lake.run_for_log(&["run", file, "--once"]);
    sync();
    database.execute("INSERT INTO t VALUES (2, 0, repeat('x', 9000)); UPDATE t SET a = 1 WHERE id = 2");
    assert!(!sync().repeated_work());
    database.execute("UPDATE t SET a = 2");
    let log = sync();
    assert!(log.has_diverged("t"), "{log}");
    assert!(log.needed_recopies_of("t") > 0, "{log}");
    assert_eq!(lake.sql("SELECT id, a, coalesce(length(b), 0) FROM public.t ORDER BY id"), "1,2,9000 2,2,9000");
}

#[test]
fn a_cascade_through_rows_that_were_never_copied_is_not_lost() {
    let (database, lake) = (Database::mysql(), Lake::new());
    database.execute(
        "CREATE TABLE top (id INT PRIMARY KEY);
         CREATE TABLE middle (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES top (id) ON DELETE CASCADE);
         CREATE TABLE bottom (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES middle (id) ON DELETE CASCADE);
         INSERT INTO top VALUES (1), (2); INSERT INTO middle VALUES (1, 1), (2, 2);",
    );
    run(&lake, &database, &[LATEST]);
    database.execute("INSERT INTO bottom VALUES (1, 1), (2, 2); DELETE FROM top WHERE id = 1;");
    run(&lake, &database, &[LATEST]);
    assert_eq!(rows(&lake, &database, "bottom", "id"), ["2"]);
}

#[test]
fn a_start_in_the_past_copies_only_the_tables_that_were_altered_since() {
    for (database, gtids) in [
        (Database::mysql(), None),
        (Database::mysql_with_gtids(), Some("gtid_executed")),
        (Database::new(Server::mariadb(&[])), Some("gtid_binlog_pos")),
    ] {
        database.execute(
            "FLUSH BINARY LOGS; CREATE TABLE steady (id INT PRIMARY KEY); CREATE TABLE swapped (id INT PRIMARY KEY, a INT, b INT);
             INSERT INTO steady VALUES (1); INSERT INTO swapped VALUES (1, 1, 2); DO SLEEP(1);",
        );
        let is_mariadb = database.server.engine == Engine::MariaDb;
        let status = database.execute(if is_mariadb { "SHOW MASTER STATUS" } else { "SHOW BINARY LOG STATUS" });
        let [file, offset, ..] = Vec::from_iter(status.split('\t'))[..] else { panic!("{status}") };
        let mut starts = vec![at_offset(file, offset)];
        let executed = gtids.map(|name| database.execute(&format!("SELECT @@global.{name}")));
        starts.extend(executed.map(|set| format!("specific-offset\n  scan.startup.specific-offset.gtid-set: {set}")));
        starts.push(format!(
            "timestamp\n  scan.startup.timestamp-millis: {}000",
            database.execute("SELECT UNIX_TIMESTAMP()")
        ));
        database.execute(
            "INSERT INTO steady VALUES (2); INSERT INTO swapped VALUES (2, 1, 2); CREATE INDEX i ON steady (id); FLUSH BINARY LOGS;
             ALTER TABLE swapped MODIFY a INT AFTER b; INSERT INTO steady VALUES (3);",
        );
        let starts = starts.iter().map(|start| (start.as_str(), "2 3"));
        // `earliest-offset` is tested only on MariaDB, because the shared servers have long logs.
        for (start, expected) in starts.chain(is_mariadb.then_some(("earliest-offset", "1 2 3"))) {
            let lake = Lake::new();
            let log = run(&lake, &database, &[&format!("scan.startup.mode: {start}")]);
            assert!(
                log.has(|event| matches!(event, Event::CopySkipped { table } if table.ends_with(".steady"))),
                "{log}"
            );
            assert!(log.copies_of("swapped") > 0 && log.warned_about(".swapped is copied"), "{log}");
            assert_eq!(rows(&lake, &database, "steady", "id").join(" "), expected, "{start}");
            assert_eq!(rows(&lake, &database, "swapped", "id, a, b"), ["1|1|2", "2|1|2"]);
            assert_eq!(lake.status()["position"].as_str().unwrap().starts_with("binlog"), gtids.is_none());
        }
        for (file, offset) in [("binlog.999999", "4"), (file, "5")] {
            let start = format!("scan.startup.mode: {}", at_offset(file, offset));
            try_run(&Lake::new(), &database, &[&start]).assert_failure(1, "cannot start at binlog", "scan.startup");
        }
    }
}

#[test]
fn the_committed_offset_takes_over_another_programs_slot() {
    // Older slots on the server would make every table look recently altered.
    let (database, lake) = (Database::new(Server::postgres(&["--wal_level=logical"])), Lake::new());
    let slot = format!("slot.name: {}", database.name);
    let keys = ["scan.startup.mode: committed-offset", &slot];
    database.execute(
        "CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE replaced (id int PRIMARY KEY, a int);
         INSERT INTO t VALUES (1); INSERT INTO replaced VALUES (1, 1);",
    );
    database.execute_as_admin("CREATE PUBLICATION dbz_publication FOR ALL TABLES");
    try_run(&lake, &database, &keys).assert_failure(1, "no such slot", "slot.name");
    database.execute(&format!(
        "SELECT pg_create_logical_replication_slot('{}', 'pgoutput');
         INSERT INTO t VALUES (2); INSERT INTO replaced VALUES (2, 2); ALTER TABLE replaced DROP a, ADD a int;",
        database.name
    ));
    run(&lake, &database, &keys);
    database.execute("INSERT INTO t VALUES (3)");
    assert!(!run(&lake, &database, &[&slot]).copied_any());
    assert_eq!(rows(&lake, &database, "t", "id"), ["2", "3"]);
    assert_eq!(rows(&lake, &database, "replaced", "*"), ["1|null", "2|null"]);
}

#[test]
fn a_snapshot_leaves_nothing_on_the_server_and_can_be_taken_again() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (0);");
    let left = "SELECT (SELECT count(*) FROM pg_publication) + count(*) FROM pg_replication_slots
                WHERE database = current_database()";
    for id in ["1", "2"] {
        database.execute(&format!("UPDATE t SET id = {id}"));
        run(&lake, &database, &["scan.startup.mode: snapshot", "slot.name: once"]);
        assert_eq!(rows(&lake, &database, "t", "id"), [id]);
        assert_eq!(database.execute(left), "0");
    }
}
