//! The cases in `tests/cases`: `before.sql` is copied, `after.sql` comes through the log, and the lake must end equal.

use crate::support::ViewReader::{DeltaLake, DuckDelta, DuckIceberg, PyIceberg};
use crate::support::{Database, Engine, Lake, Reader, as_readers, assert_mirrors, project_path, wait_until};

fn run(database: Database, case: &str, flags: &[&str], readers: &[Reader]) {
    let engine = if database.is_postgres() { "postgres" } else { "mysql" };
    let script = |name| {
        let sql = std::fs::read_to_string(project_path(&format!("tests/cases/{engine}/{case}/{name}.sql"))).unwrap();
        match database.server.engine {
            Engine::MariaDb => sql
                .replace("cte_max_recursion_depth", "max_recursive_iterations")
                // MariaDB stores JSON as text, which cannot contain binary values.
                .replace("UNHEX(SHA2('x', 512))", "TO_BASE64(UNHEX(SHA2('x', 512)))"),
            _ => sql,
        }
    };
    let (stopped, running) = (Lake::new(), Lake::new());
    database.execute(&script("before"));
    stopped.sync(&database.url(), flags);
    let following = running.start_sync(&database.url(), flags);
    wait_until("the copy ends", || {
        running.status()["tables"]
            .as_array()
            .is_some_and(|tables| !tables.is_empty() && tables.iter().all(|table| table["state"] == "current"))
    });
    database.execute(&script("after"));
    stopped.sync(&database.url(), flags);
    assert_mirrors(&stopped, &database, readers);
    stopped.verify(&database.url(), &[]).assert_success();

    following.stop();
    running.sync(&database.url(), flags);
    assert_mirrors(&running, &database, &[Reader::Inlet, Reader::Rust]);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn every_case_through_the_views() {
    for (engine, database) in [("postgres", Database::postgres as fn() -> _), ("mysql", Database::mysql_with_gtids)] {
        for case in project_path("tests/cases").join(engine).read_dir().unwrap() {
            let (case, all) = (case.unwrap().file_name(), as_readers(&[DuckIceberg, DuckDelta, PyIceberg, DeltaLake]));
            run(database(), case.to_str().unwrap(), &["--views=iceberg,delta"], &all);
        }
    }
}

macro_rules! cases {
    ($($server:ident),* in $folder:literal: $cases:tt) => {
        $(cases!($server, $folder, $cases);)*
    };
    ($server:ident, $folder:literal, [$($case:ident),*]) => {
        mod $server {
            $(#[test]
            fn $case() {
                super::run(super::Database::$server(), &stringify!($case).replace('_', "-"), &[], &super::Reader::ALL);
            })*

            #[test]
            fn every_folder_is_listed() {
                let folders = super::project_path("tests/cases").join($folder).read_dir().unwrap();
                assert_eq!(folders.count(), [$(stringify!($case)),*].len());
            }
        }
    };
}

cases!(mysql_with_gtids, mariadb in "mysql": [cascade_delete, column_changes, column_values, dates_and_zones,
    foreign_key_other_session_db, json_long_binary, key_updates, merge_tables, shadow_table_swap, text_key_collation, xa_savepoint_truncate]);
cases!(postgres in "postgres": [arrays_json_text, column_changes, ctas_matrix, empty_table_first, enum_label_added_then_renamed,
    generated_function_replaced, inheritance, key_updates, large_transaction, no_replica_identity, numbers_and_times,
    partitioned_table, partman_template_key, truncate, unchanged_toast, unlogged_staging]);
