//! A fault that concerns one table sets that table aside, and the other tables go on.

use bson::doc;
use serde_json::Value;

use crate::support::{Database, Engine, Event, Lake, MongoDatabase, PipelineFixture, assert_no_secrets, wait_until};

/// The table's entry in `inlet status --json`, or null.
fn status_of(lake: &Lake, name: &str) -> Value {
    let tables = lake.status()["tables"].as_array().cloned().unwrap_or_default();
    tables.into_iter().find(|table| table["name"] == name).unwrap_or_default()
}

fn wait_for_state(lake: &Lake, name: &str, state: &str) -> Value {
    wait_until(&format!("{name} is {state}"), || status_of(lake, name)["state"] == state);
    status_of(lake, name)
}

const TWO_TABLES: &str = "CREATE TABLE good (id INT PRIMARY KEY); INSERT INTO good VALUES (1);
     CREATE TABLE bad (id INT PRIMARY KEY, n INT); INSERT INTO bad VALUES (1, 1);";
const NARROWING: &str = "transform: [{source-table: DB.bad, projection: 'id, CAST(n AS TINYINT) AS n'}]";

#[test]
fn a_failed_table_keeps_its_rows_through_a_restart_and_is_copied_once_the_cause_is_gone() {
    for database in [Database::postgres(), Database::mysql()] {
        let fixture = PipelineFixture::new(database, TWO_TABLES);
        fixture.write_pipeline(&format!("{NARROWING}\npipeline: {{checkpoint-interval: 200ms}}")).run(&[]);
        let PipelineFixture { database, lake } = &fixture;
        let (good, bad) = (database.lake_table("good"), database.lake_table("bad"));
        let running = lake.start(&["run", "p.yaml"]);
        database.execute("BEGIN; INSERT INTO bad VALUES (2, 2), (3, 300); INSERT INTO good VALUES (2); COMMIT;");
        let failed = wait_for_state(lake, &bad, "failed");
        assert!(failed["error"].as_str().unwrap().contains("300"), "{failed}");
        assert!(failed["help"].as_str().unwrap().contains("TRY_CAST"), "{failed}");
        database.execute("INSERT INTO good VALUES (3);");
        lake.wait_for(&format!("SELECT count(*) FROM {good}"), "3");
        let log = running.stop();
        assert!(log.has(|event| matches!(event, Event::TableFailed { table, .. } if *table == bad)) && !log.retried());

        let query = lake.try_sql(&format!("SELECT * FROM {bad}"), "csv").assert_success();
        assert_eq!(query.stdout, "id,n\n1,1\n");
        assert!(query.stderr.contains("has failed"), "{}", query.stderr);
        let verified = lake.run(&["verify", "p.yaml"]);
        assert!(verified.code == Some(1) && verified.stdout.contains("has failed"), "{}", verified.stdout);
        database.execute("INSERT INTO good VALUES (4);");
        fixture.try_run(&[]).assert_failure(1, "TINYINT cannot hold `300`", "TRY_CAST");
        assert_eq!([fixture.rows("DB.good"), fixture.rows("DB.bad")], ["1 2 3 4", "1,1"]);

        let running = lake.start(&["run", "p.yaml"]);
        wait_until("the table has failed again", || {
            running.log().has(|event| matches!(event, Event::TableFailed { .. }))
        });
        database.execute("UPDATE bad SET n = 3 WHERE id = 3;");
        wait_for_state(lake, &bad, "current");
        assert!(running.stop().has(|event| matches!(event, Event::TableRecovered { table } if *table == bad)));
        assert_eq!(fixture.rows("DB.bad"), "1,1 2,2 3,3");
        lake.run(&["verify", "p.yaml"]).assert_success();
    }
}

#[test]
fn a_failed_table_takes_the_edit_that_its_help_names_or_leaves_with_the_selection() {
    let fixture = PipelineFixture::new(Database::postgres(), TWO_TABLES);
    fixture.write_pipeline(NARROWING).run(&[]);
    fixture.database.execute("INSERT INTO bad VALUES (2, 300);");
    fixture.try_run(&[]).assert_failure(1, "public.bad has failed", "TRY_CAST");
    fixture.write_pipeline(&NARROWING.replace("CAST", "TRY_CAST")).run(&[]);
    assert_eq!(fixture.rows("DB.bad"), "1,1 2,");

    let (lake, url) = (Lake::new(), fixture.database.url());
    let as_tiny = "--set=public.bad:inlet.type.n=TINYINT";
    lake.try_sync(&url, &[as_tiny]).assert_failure(1, "public.bad has failed", "inlet.type.n");
    assert_eq!(lake.sql("SELECT * FROM public.good"), "1");
    lake.try_sql("SELECT * FROM public.bad", "csv").assert_failure(1, "is not mirrored", "inlet.type.n");
    lake.sync(&url, &["--exclude=bad"]);
    assert_eq!(status_of(&lake, "public.bad"), Value::Null);
}

#[test]
fn a_table_past_a_limit_fails_and_gets_the_columns_that_it_has_by_the_time_it_recovers() {
    let fixture = PipelineFixture::new(Database::mysql(), TWO_TABLES);
    let with_limit = |columns: u32| format!("pipeline: {{mode: mirror, limit.columns: {columns}}}");
    fixture.write_pipeline(&with_limit(2)).run(&[]);
    fixture.database.execute(
        "ALTER TABLE bad ADD a INT DEFAULT 5; ALTER TABLE bad DROP n, ADD b TEXT; INSERT INTO good VALUES (2);",
    );
    fixture.try_run(&[]).assert_failure(1, "more than 2 columns", "raise `limit.columns`");
    assert_eq!([fixture.rows("DB.good"), fixture.rows("DB.bad")], ["1 2", "1,1"]);
    fixture.write_pipeline(&with_limit(3)).run(&[]);
    assert_eq!([fixture.column_types("DB.bad"), fixture.rows("DB.bad")], ["id INT, a INT, b STRING", "1,5,"]);
}

#[test]
fn a_later_table_whose_key_is_hidden_fails_until_the_user_decides() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE users (id INT PRIMARY KEY, ssn TEXT); INSERT INTO users VALUES (1, 'SECRET-1');");
    let (url, hide) = (database.url(), "--exclude-columns=users.ssn");
    lake.sync(&url, &[hide]);
    database.execute(
        "CREATE TABLE by_ssn (ssn TEXT PRIMARY KEY, n INT); INSERT INTO by_ssn VALUES ('SECRET-1', 1);
         INSERT INTO users VALUES (2, 'SECRET-2');",
    );
    for _ in 0..2 {
        lake.try_sync(&url, &[hide]).assert_failure(1, "by_ssn.ssn is in the key", "--reveal-columns");
    }
    assert_eq!(lake.sql("SELECT sum(id) FROM public.users"), "3");
    assert_no_secrets(lake.folder.path(), &["SECRET"]);
    let help = status_of(&lake, "public.by_ssn")["help"].as_str().unwrap().replace('\'', "");
    let flags = help.split('`').find(|part| part.starts_with("--reveal-columns")).unwrap().split(' ');
    lake.sync(&url, &Vec::from_iter(flags.chain([hide])));
    assert_eq!(lake.sql("SELECT * FROM public.by_ssn"), "SECRET-1,1");
}

#[test]
fn columns_with_reserved_names_are_renamed_and_can_be_hidden_and_verified() {
    for database in [Database::postgres(), Database::mysql()] {
        let quote = if database.is_postgres() { "\"" } else { "`" };
        let execute = |sql: &str| database.execute(&sql.replace('"', quote));
        execute(
            r#"CREATE TABLE t ("_KEY_id" INT PRIMARY KEY, "_VALUE_KIND" INT, "__VALUE_KIND" INT, "_SEQUENCE_NUMBER" TEXT);
               INSERT INTO t VALUES (1, 2, 3, 'SECRET'), (2, 2, 3, 'SECRET');
               CREATE TABLE u (id INT PRIMARY KEY, "__VALUE_KIND" INT);"#,
        );
        let (lake, url, flags) = (Lake::new(), database.url(), ["--exclude-columns=_SEQUENCE_NUMBER"]);
        lake.sync(&url, &flags);
        execute(
            r#"UPDATE t SET "_VALUE_KIND" = 7; DELETE FROM t WHERE "_KEY_id" = 2; ALTER TABLE t ADD "_KEY_b" INT DEFAULT 4;"#,
        );
        assert!(!lake.sync(&url, &flags).repeated_work());
        let table = database.lake_table("t");
        assert_eq!(lake.column_types(&table), "__KEY_id INT, __VALUE_KIND INT, ___VALUE_KIND INT, __KEY_b INT");
        assert_eq!(lake.sql(&format!("SELECT * FROM {table}")), "1,7,3,4");
        assert_eq!(lake.column_types(&database.lake_table("u")), "id INT, __VALUE_KIND INT");
        assert_no_secrets(lake.folder.path(), &["SECRET"]);
        lake.verify(&url, &flags).assert_success();
    }
}

#[test]
fn a_time_series_is_skipped_until_it_becomes_an_ordinary_collection() {
    let (database, lake) = (MongoDatabase::shared(), Lake::new());
    database.insert("items", [doc! {"_id": 1}]);
    let running = lake.start_sync(&database.url(), &[]);
    let (items, series) = (database.table("items"), database.table("series"));
    lake.wait_for(&format!("SELECT count(*) FROM {items}"), "1");
    database.run(doc! {"create": "series", "timeseries": {"timeField": "at"}});
    database.insert("series", [doc! {"at": bson::DateTime::now()}]);
    assert!(wait_for_state(&lake, &series, "skipped")["reason"].as_str().unwrap().contains("time series"));
    database.insert("items", [doc! {"_id": 2}]);
    lake.wait_for(&format!("SELECT count(*) FROM {items}"), "2");
    assert!(running.stop().has(|event| matches!(event, Event::TableSkipped { table, .. } if *table == series)));
    lake.sync(&database.url(), &[]);
    lake.verify(&database.url(), &[]).assert_success();

    database.run(doc! {"drop": "series"});
    database.insert("series", [doc! {"_id": 1}]);
    lake.sync(&database.url(), &[]);
    assert_eq!(lake.sql(&format!("SELECT count(*) FROM {series}")), "1");
}

#[test]
fn a_table_whose_name_is_too_long_for_the_disk_fails_until_it_is_renamed() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute("CREATE TABLE t (id INT PRIMARY KEY);");
    lake.sync(&database.url(), &[]);
    let name = format!("\"{}\"", "#".repeat(60));
    database.execute(&format!("CREATE TABLE {name} (id INT PRIMARY KEY); INSERT INTO t VALUES (1);"));
    lake.try_sync(&database.url(), &[]).assert_failure(1, "has failed", "shorten the table's name");
    assert_eq!(lake.sql("SELECT * FROM public.t"), "1");
    database.execute(&format!("ALTER TABLE {name} RENAME TO short;"));
    lake.sync(&database.url(), &[]);
    assert_eq!(lake.status()["tables"].as_array().unwrap().len(), 2);
}

#[test]
fn a_column_that_is_hidden_while_its_table_has_failed_is_gone_after_the_new_copy() {
    let fixture = PipelineFixture::new(
        Database::postgres(),
        "CREATE TABLE bad (id INT PRIMARY KEY, n INT, ssn TEXT); INSERT INTO bad VALUES (1, 1, 'SECRET');",
    );
    fixture.write_pipeline(&NARROWING.replace("id,", "id, ssn,")).run(&[]);
    fixture.database.execute("UPDATE bad SET n = 300;");
    fixture.try_run(&[]).assert_failure(1, "public.bad has failed", "TRY_CAST");
    fixture.write_pipeline(NARROWING).execute_and_run("UPDATE bad SET n = 3;");
    assert_eq!(fixture.rows("DB.bad"), "1,3");
}

#[test]
fn a_fault_in_a_table_with_soft_deletes_stops_the_pipeline_so_that_no_delete_is_lost() {
    let fixture = PipelineFixture::new(Database::mysql(), TWO_TABLES);
    let with_limit = |columns: u32| {
        let transform = "transform: [{source-table: DB.bad, converter-after-transform: SOFT_DELETE}]";
        format!("{transform}\npipeline: {{limit.columns: {columns}}}")
    };
    fixture.write_pipeline(&with_limit(2)).run(&[]);
    fixture.database.execute("ALTER TABLE bad ADD a INT; INSERT INTO bad VALUES (2, 2, 2); DELETE FROM bad;");
    fixture.try_run(&[]).assert_failure(1, "cannot be set aside", "raise `limit.columns`");
    assert!(!fixture.write_pipeline(&with_limit(3)).run(&[]).copied_any());
    assert_eq!(fixture.rows("DB.bad"), "1,1, 2,2,2");
}

#[test]
fn a_failed_table_keeps_its_masks_when_it_is_renamed_during_a_gap_in_the_log() {
    let fixture = PipelineFixture::new(
        Database::new(Engine::MySql.start_node()),
        "CREATE TABLE users (id INT PRIMARY KEY, ssn TEXT); INSERT INTO users VALUES (1, 'SECRET');",
    );
    let with_limit = |columns: u32| format!("  columns.exclude: users.ssn\npipeline: {{limit.columns: {columns}}}");
    fixture.write_pipeline(&with_limit(2)).run(&[]);
    fixture.database.execute("ALTER TABLE users ADD a INT, ADD b INT;");
    fixture.try_run(&[]).assert_failure(1, "more than 2 columns", "raise `limit.columns`");
    fixture.database.execute("ALTER TABLE users RENAME TO people, RENAME COLUMN ssn TO tax_id;");
    fixture.database.purge_log();
    fixture.write_pipeline(&with_limit(9)).run(&[]);
    assert_eq!(fixture.lake.sql(&format!("SELECT id FROM {}", fixture.database.lake_table("people"))), "1");
    assert_no_secrets(&fixture.lake.warehouse, &["SECRET"]);
}

#[test]
fn a_merged_table_gets_the_column_that_a_source_table_has_gained_while_it_had_failed() {
    let fixture = PipelineFixture::new(
        Database::postgres(),
        "CREATE TABLE a (id INT PRIMARY KEY, n INT); INSERT INTO a VALUES (1, 1);
         CREATE TABLE b (id INT PRIMARY KEY, n INT); INSERT INTO b VALUES (2, 2);",
    );
    fixture.write_pipeline(
        "transform: [{source-table: DB.a, filter: 'CAST(n AS TINYINT) > 0'}]
route: [{source-table: 'DB.a', sink-table: DB.merged}, {source-table: 'DB.b', sink-table: DB.merged}]",
    );
    fixture.run(&[]);
    fixture.database.execute("INSERT INTO a VALUES (3, 300);");
    fixture.try_run(&[]).assert_failure(1, "public.a has failed", "TRY_CAST");
    fixture.execute_and_run("ALTER TABLE a ADD more INT DEFAULT 7; UPDATE a SET n = 3 WHERE id = 3;");
    assert_eq!(fixture.rows("DB.merged"), "1,1,7 2,2, 3,3,7");
}

#[test]
fn the_status_of_a_routed_table_has_the_facts_about_its_source_table() {
    let fixture = PipelineFixture::new(Database::postgres(), "CREATE TABLE events (n INT);");
    fixture.write_pipeline("route: [{source-table: DB.events, sink-table: raw.events}]").run(&[]);
    assert_eq!(status_of(&fixture.lake, "raw.events")["inserts_only"], true);
}
