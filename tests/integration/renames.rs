//! A renamed table gets its rows from the lake, and is copied only where those could differ from the source's.

use crate::support::{
    Database, Event, Lake, Log, PipelineFixture, Reader, assert_mirrors, assert_never_diverged, wait_until,
};

#[track_caller]
fn follow(lake: &Lake, database: &Database, sql: &str, flags: &[&str]) -> Log {
    database.execute(sql);
    let log = lake.sync(&database.url(), flags);
    println!("{sql}\n{log}");
    assert_never_diverged(&log);
    assert_mirrors(lake, database, &[Reader::Inlet]);
    log
}

fn follows_renames(database: Database, flags: &[&str]) {
    let lake = Lake::new();
    let copies = |sql: &str| follow(&lake, &database, sql, flags).began_any_copy();
    let rename = |pairs: &[(&str, &str)]| match database.is_postgres() {
        true => String::from_iter(pairs.iter().map(|(from, to)| format!("ALTER TABLE {from} RENAME TO {to};"))),
        false => format!(
            "RENAME TABLE {};",
            Vec::from_iter(pairs.iter().map(|(from, to)| format!("{from} TO {to}"))).join(", ")
        ),
    };
    let identity = if database.is_postgres() { "ALTER TABLE bag REPLICA IDENTITY FULL;" } else { "" };
    copies(&format!(
        "CREATE TABLE a (id INT PRIMARY KEY, n INT); CREATE TABLE b (id INT PRIMARY KEY, word TEXT); CREATE TABLE bag (n INT); {identity}
         INSERT INTO a VALUES (1, 1), (2, 2), (3, 3); INSERT INTO b VALUES (1, 'one'); INSERT INTO bag VALUES (1), (1), (2);"
    ));
    for sql in [
        format!("DELETE FROM a WHERE id = 1; {} UPDATE t SET n = 20 WHERE id = 2;", rename(&[("a", "t")])),
        format!("DELETE FROM bag WHERE n = 2; {} UPDATE sack SET n = 3;", rename(&[("bag", "sack")])),
        format!(
            "INSERT INTO b VALUES (2, 'two'); {} DELETE FROM b WHERE n = 3;",
            rename(&[("t", "x"), ("b", "t"), ("x", "b")])
        ),
    ] {
        assert!(!copies(&sql), "{sql}");
    }
    // These are the steps of an online schema change.
    copies("CREATE TABLE _t_new (id INT PRIMARY KEY, word TEXT, n INT); INSERT INTO _t_new SELECT id, word, 7 FROM t;");
    let swap = rename(&[("t", "_t_old"), ("_t_new", "t")]);
    assert!(!copies(&format!(
        "UPDATE _t_new SET n = 8 WHERE id = 1; {swap} DROP TABLE _t_old; INSERT INTO t VALUES (3, 'three', 9);"
    )));
    assert_mirrors(&lake, &database, &Reader::ALL);
}

const IN_THE_BACKGROUND: [&str; 2] = ["--set", "inlet.background-rewrite-size=1b"];

#[test]
fn postgres() {
    follows_renames(Database::postgres(), &[]);
}

#[test]
fn mysql_in_the_background() {
    follows_renames(Database::mysql_with_gtids(), &IN_THE_BACKGROUND);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn mariadb() {
    follows_renames(Database::mariadb(), &[]);
}

#[test]
fn a_running_pipeline_follows_a_swap_under_writes() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT); CREATE TABLE shadow (id BIGINT PRIMARY KEY, n INT, word TEXT DEFAULT 'new');
         INSERT INTO t SELECT n, n FROM generate_series(1, 20000) n; INSERT INTO shadow SELECT * FROM t;",
    );
    lake.sync(&database.url(), &IN_THE_BACKGROUND);
    let running = lake.start_sync(&database.url(), &IN_THE_BACKGROUND);
    let workload = database.start_workload(|round| format!("UPDATE t SET n = n + 1 WHERE id = {};", round % 1000));
    wait_until("changes arrive", || lake.sql("SELECT count(*) FROM public.t WHERE n <> id") != "0");
    database.execute("BEGIN; DROP TABLE t; ALTER TABLE shadow RENAME TO t; COMMIT;");
    lake.wait_for("SELECT count(word), max(n - id) > 0 FROM public.t", "20000,true");
    drop(workload);
    let log = running.stop();
    assert!(log.has(|event| matches!(event, Event::TableRenamed { .. })) && !log.began_any_copy(), "{log}");
    assert!(!follow(&lake, &database, "SELECT 1", &IN_THE_BACKGROUND).began_any_copy());
}

#[test]
fn a_table_with_rules_under_either_name_is_copied() {
    let table = |name: &str| {
        format!("CREATE TABLE {name} (id INT PRIMARY KEY, n INT); INSERT INTO {name} VALUES (1, 1), (2, 0);")
    };
    let fixture = PipelineFixture::new(Database::mysql(), &["a1", "b1", "c1"].map(table).concat());
    fixture.write_pipeline(
        "transform: [{source-table: 'DB.a1', filter: n > 0}, {source-table: 'DB.b2', filter: n > 0}]
route: [{source-table: 'DB.c2', sink-table: other.c}]",
    );
    let flags = ["--allow-unmatched-rules"];
    fixture.run(&flags);
    fixture.database.execute("RENAME TABLE a1 TO a2, b1 TO b2, c1 TO c2;");
    let log = fixture.run(&flags);
    assert_eq!(["a2", "b2", "c2"].map(|table| log.copies_of(table)), [1, 1, 0], "{log}");
    assert_eq!(["DB.b2", "other.c"].map(|table| fixture.rows(table)), ["1,1", "1,1 2,0"]);
}
