//! A pipeline file that is edited between two runs.

use crate::support::{Database, PipelineFixture};

fn started(rules: &str) -> PipelineFixture {
    let fixture = PipelineFixture::new(
        Database::postgres(),
        "CREATE TABLE t (id int PRIMARY KEY, n int, secret text); INSERT INTO t VALUES (1, 1, 'a'), (2, 20, 'b');
         CREATE TABLE u (id int PRIMARY KEY); INSERT INTO u VALUES (7);",
    );
    fixture.write_pipeline(rules).execute_and_run("");
    fixture
}

#[test]
fn an_edit_that_old_rows_would_not_follow_stops_until_a_choice_is_made() {
    let fixture = started("");
    fixture.database.execute("INSERT INTO t VALUES (3, 3, 'c');");
    fixture.write_pipeline("transform: [{source-table: DB.t, filter: n > 10}]");
    fixture.try_run(&[]).assert_failure(
        2,
        "`filter` changed since the rows of public.t were written",
        "--on-edit recopy",
    );
    assert_eq!(fixture.rows("DB.t"), "1,1,a 2,20,b");
    fixture.try_run(&["--on-edit", "keep"]).assert_success();
    assert_eq!(fixture.rows("DB.t"), "1,1,a 2,20,b");
    assert!(
        !fixture
            .write_pipeline("transform: [{source-table: DB.t, filter: n>10, description: x}]")
            .execute_and_run("")
            .repeated_work()
    );

    fixture.write_pipeline("transform: [{source-table: DB.t, filter: n > 10, projection: 'n, id'}]");
    let log = fixture.run(&["--on-edit", "recopy"]);
    assert!(log.recopies_of("t") > 0 && log.recopies_of("u") == 0, "{log}");
    assert_eq!(fixture.rows("DB.t"), "20,2");

    fixture.write_pipeline("").try_run(&[]).assert_failure(2, "`filter` and `projection` changed", "--on-edit");
    fixture.lake.run(&["recopy", "lake", "public.t"]).assert_success();
    fixture.execute_and_run("");
    // Only `--on-edit` lifts a mask.
    assert_eq!(fixture.rows("DB.t"), "1,1 2,20 3,3");
    fixture.try_run(&["--on-edit", "recopy"]).assert_success();
    assert_eq!(fixture.rows("DB.t"), "1,1,a 2,20,b 3,3,c");
}

#[test]
fn another_hash_key_is_an_edit_and_is_never_stored() {
    let rules =
        "transform: [{source-table: DB.t, projection: 'id, HASH(secret) AS h'}]\npipeline: {hash-key: pepper-1}";
    let fixture = started(rules);
    fixture.write_pipeline(&rules.replace("pepper-1", "pepper-2")).try_run(&[]).assert_failure(
        2,
        "`hash-key` changed",
        "--on-edit",
    );
    let mut search = std::process::Command::new("grep");
    assert_eq!(search.args(["-r", "pepper", &fixture.lake.warehouse]).status().unwrap().code(), Some(1));
}

#[test]
fn a_new_route_or_table_is_copied_and_an_old_target_stays() {
    let fixture = started("  tables.glob: t");
    fixture
        .write_pipeline("route: [{source-table: DB.t, sink-table: ods.t}]")
        .execute_and_run("DELETE FROM t WHERE id = 1;");
    assert_eq!(["DB.t", "ods.t", "DB.u"].map(|table| fixture.rows(table)), ["1,1,a 2,20,b", "2,20,b", "7"]);
}

#[test]
fn a_column_that_was_ignored_needs_a_copy_to_be_followed() {
    let fixture = started("pipeline: {schema.change.behavior: ignore}");
    fixture.execute_and_run("ALTER TABLE u ADD n int; INSERT INTO u VALUES (8, 1);");
    fixture.write_pipeline("").try_run(&[]).assert_failure(2, "`schema.change.behavior` changed", "--on-edit recopy");
    fixture.try_run(&["--on-edit", "recopy"]).assert_success();
    assert_eq!(fixture.rows("DB.u"), "7, 8,1");
}
