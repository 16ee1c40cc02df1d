//! The event trigger that keeps inlet's publications from failing the application's statements.

use std::process::Command;

use crate::support::{
    Database, Lake, Reader, Session, assert_mirrors, assert_never_diverged, causes_recopy, output_of, tool_path,
};

const TABLE: &str = "(id INT PRIMARY KEY, code INT NOT NULL, n INT)";
const GUARD_OBJECTS: &str = "
    SELECT (SELECT count(*) FROM pg_event_trigger WHERE evtname LIKE 'inlet%')
         + (SELECT count(*) FROM pg_namespace WHERE nspname LIKE 'inlet%')";

/// The statements that this output asks a superuser to run.
fn for_superuser(output: &str) -> &str {
    output.split_once("have a superuser run `").unwrap_or_else(|| panic!("{output}")).1.split_once('`').unwrap().0
}

/// Has an administrator install what `check` prints.
pub fn install_guard(database: &Database, lake: &Lake) {
    database.execute_as_admin(for_superuser(&lake.run(&["check", &database.url()]).assert_success().stdout));
}

/// A guarded database with these tables, each with two rows, and a lake that has them.
fn guarded(tables: &[&str]) -> (Database, Lake) {
    let (database, lake) = (Database::postgres(), Lake::new());
    for table in tables {
        database.execute(&format!("CREATE TABLE {table} {TABLE}; INSERT INTO {table} VALUES (1, 1, 0), (2, 2, 0)"));
    }
    install_guard(&database, &lake);
    lake.sync(&database.url(), &[]);
    (database, lake)
}

fn swap_key(table: &str) -> String {
    format!(
        "ALTER TABLE {table} DROP CONSTRAINT {table}_pkey; UPDATE {table} SET n = n + 1;
         DELETE FROM {table} WHERE id = 2; ALTER TABLE {table} ADD PRIMARY KEY (code);"
    )
}

fn identities(database: &Database) -> String {
    database.execute(
        "SELECT string_agg(relreplident::text, '' ORDER BY relname) FROM pg_class
         WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace",
    )
}

#[test]
fn no_way_of_losing_an_identity_fails_an_update() {
    let (database, lake) = guarded(&["t", "bystander"]);
    assert!(!lake.run(&["check", &database.url()]).assert_success().stdout.contains("superuser"));
    let update = "UPDATE t SET n = n + 1; DELETE FROM t WHERE id < 0;";
    let by_index = "CREATE UNIQUE INDEX by_id ON t (id); ALTER TABLE t REPLICA IDENTITY USING INDEX by_id";
    let default = "ALTER TABLE t REPLICA IDENTITY DEFAULT";
    let add_key = "ALTER TABLE t ADD PRIMARY KEY (id)";
    let by_domain = "CREATE DOMAIN tag AS INT; ALTER TABLE t DROP CONSTRAINT t_pkey, ADD tag tag DEFAULT 1, ADD PRIMARY KEY (id, tag)";
    for (before, loss, repair) in [
        ("", "ALTER TABLE t REPLICA IDENTITY NOTHING", default),
        ("", "ALTER TABLE t DROP CONSTRAINT t_pkey", add_key),
        (by_index, "DROP INDEX by_id", default),
        (by_index, "DROP INDEX CONCURRENTLY by_id", default),
        (by_domain, "DROP DOMAIN tag CASCADE", add_key),
        ("", "DO $$ BEGIN ALTER TABLE t REPLICA IDENTITY NOTHING; UPDATE t SET n = 0; END $$", default),
        ("", "ALTER TABLE public.T SET UNLOGGED", "ALTER TABLE t SET LOGGED"),
    ] {
        if !before.is_empty() {
            causes_recopy(&lake, &database, before);
        }
        database.execute(&format!("{loss}; {update} {repair}"));
        let log = lake.sync(&database.url(), &[]);
        assert!(!log.mentions("bystander"), "{log}");
        assert_mirrors(&lake, &database, &[Reader::Inlet]);
    }
    causes_recopy(&lake, &database, &format!("BEGIN; {} COMMIT;", swap_key("t")));
    assert!(!causes_recopy(&lake, &database, &format!("ALTER TABLE t ADD more INT; CREATE INDEX ON t (n); {update}")));
    assert_eq!(identities(&database), "dd");
}

#[test]
fn partitions_can_be_updated_whatever_becomes_of_their_identities() {
    let (database, lake) = guarded(&["t"]);
    let recopies = |sql: &str| causes_recopy(&lake, &database, sql);
    recopies(
        "CREATE TABLE keyed (id INT PRIMARY KEY, n INT) PARTITION BY LIST (id); CREATE TABLE k1 PARTITION OF keyed DEFAULT;
         CREATE TABLE bag (id INT, n INT) PARTITION BY LIST (id); CREATE TABLE b1 PARTITION OF bag FOR VALUES IN (1);
         ALTER TABLE b1 REPLICA IDENTITY FULL; INSERT INTO keyed VALUES (1, 0); INSERT INTO bag VALUES (1, 0);",
    );
    let update = "UPDATE keyed SET n = n + 1; UPDATE bag SET n = n + 1;";
    recopies(&format!(
        "ALTER TABLE k1 REPLICA IDENTITY NOTHING; ALTER TABLE b1 REPLICA IDENTITY DEFAULT; {update}
         ALTER TABLE k1 REPLICA IDENTITY DEFAULT; ALTER TABLE b1 REPLICA IDENTITY FULL;"
    ));
    recopies(&format!(
        "ALTER TABLE keyed DROP CONSTRAINT keyed_pkey; CREATE TABLE k2 PARTITION OF keyed FOR VALUES IN (2);
         CREATE TABLE b2 PARTITION OF bag FOR VALUES IN (2); INSERT INTO keyed VALUES (2, 0); INSERT INTO bag VALUES (2, 0); {update}"
    ));
}

#[test]
fn the_guard_works_under_any_session_settings_and_allows_no_privilege_escalation() {
    let (database, lake) = guarded(&["a", "b", "c", "d"]);
    // This second event trigger records the user of each DDL statement. It would show if the session's own objects,
    // which come first in its search path, ran with the guard's privileges.
    database.execute_as_admin(
        "CREATE TABLE audit (who NAME); GRANT ALL ON audit TO PUBLIC;
         CREATE FUNCTION audit() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.audit VALUES (current_user); END';
         CREATE EVENT TRIGGER audit ON ddl_command_end EXECUTE FUNCTION audit();",
    );
    let session = Session::open(&database);
    session.execute(
        "CREATE TEMP TABLE pg_locks (); CREATE TEMP TABLE pg_publication ();
         CREATE FUNCTION format(TEXT, NAME, REGCLASS) RETURNS TEXT LANGUAGE sql AS 'SELECT ''DROP TABLE public.audit''';
         SET search_path = pg_temp, public, pg_catalog; SET standard_conforming_strings = off;",
    );
    session.execute(&swap_key("a"));
    session.execute(&format!("BEGIN ISOLATION LEVEL SERIALIZABLE; {} COMMIT", swap_key("b")));
    database.execute_as_admin(&format!("SET session_replication_role = replica; {}", swap_key("c")));
    assert_eq!(database.execute("SELECT DISTINCT who FROM audit"), database.name);
    database.execute_as_admin("DROP EVENT TRIGGER audit; DROP TABLE audit");

    // The session's transaction takes its snapshot before inlet adds the table to the publication.
    database.execute(&swap_key("d"));
    session.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    lake.sync(&database.url(), &[]);
    session.execute(&format!("{} COMMIT", swap_key("d")));
    causes_recopy(&lake, &database, "");
}

#[test]
fn a_migration_does_not_wait_for_another_that_has_the_publication_locked() {
    let (database, lake) = guarded(&["a", "b"]);
    let [first, second] = [Session::open(&database), Session::open(&database)];
    first.execute(&format!("BEGIN; {}", swap_key("a")));
    second.execute("SET lock_timeout = '1ms'; BEGIN; ALTER TABLE b ADD more INT");
    // Both timeouts are shorter than the time that the guard spends trying to get the lock.
    second.execute("SET statement_timeout = '250ms'; ALTER TABLE b DROP CONSTRAINT b_pkey; RESET statement_timeout");
    second.execute("UPDATE b SET n = 5; DELETE FROM b WHERE id = 1; ALTER TABLE b ADD PRIMARY KEY (code); COMMIT");
    first.execute("COMMIT");
    causes_recopy(&lake, &database, "");
}

#[test]
fn a_pipeline_that_waits_to_publish_a_table_does_not_lock_the_guard_out() {
    let (database, lake) = guarded(&["t"]);
    let [long, migration] = [Session::open(&database), Session::open(&database)];
    long.execute(&format!("CREATE TABLE late {TABLE}"));
    long.execute("BEGIN; LOCK late IN SHARE MODE");
    let running = lake.start_sync(&database.url(), &[]);
    long.wait_until_it_blocks(&database, "late");
    migration.execute(&swap_key("t"));
    long.execute("ALTER TABLE late DROP CONSTRAINT late_pkey; INSERT INTO late VALUES (1, 1, 0); COMMIT");
    lake.wait_for("SELECT count(*) FROM public.late", "1");
    migration.execute("UPDATE late SET n = 1");
    assert_never_diverged(&running.stop());
    assert_eq!(identities(&database), "dd");
    causes_recopy(&lake, &database, "");
}

#[test]
fn a_superusers_pipelines_share_one_guard_and_the_last_teardown_removes_it() {
    let (database, lakes) = (Database::postgres(), [Lake::new(), Lake::new()]);
    database.execute(&format!(
        "CREATE TABLE t {TABLE}; INSERT INTO t VALUES (1, 1, 0), (2, 2, 0);
         CREATE PUBLICATION inlet_theirs FOR TABLE t WITH (publish = 'insert')"
    ));
    database.execute_as_admin(&format!("ALTER ROLE {} SUPERUSER", database.name));
    lakes.iter().for_each(|lake| drop(lake.sync(&database.url(), &[])));
    for lake in &lakes {
        database.execute(&swap_key("t"));
        causes_recopy(lake, &database, "");
        assert_eq!(database.execute(GUARD_OBJECTS), "3");
        lake.run(&["teardown", &database.url(), &lake.warehouse]).assert_success();
    }
    assert_eq!(database.execute(GUARD_OBJECTS), "0");
    assert_eq!(database.execute("SELECT pubname FROM pg_publication_tables"), "inlet_theirs");
}

#[test]
fn a_guard_that_an_administrator_installed_outlives_its_pipeline_and_a_dump() {
    let (database, lake) = guarded(&["t"]);
    let restored = Database::postgres();
    let mut dump = Command::new(tool_path("postgres/bin/pg_dump"));
    dump.args(["-h", "127.0.0.1", "-U", "admin", "-p", &database.server.port.to_string(), &database.name]);
    // This pg_dump refuses a newer server, and writes settings that an older one lacks.
    if std::env::var("INLET_TEST_SERVERS").is_err() {
        restored.execute_as_admin(&output_of(&mut dump, ""));
        restored.execute_as_admin(&swap_key("t"));
    }

    let farewell = lake.run(&["teardown", &database.url(), &lake.warehouse]).assert_success().stdout;
    database.execute(&swap_key("t"));
    database.execute_as_admin(&format!("DROP OWNED BY {}; CREATE TABLE other (id INT)", database.name));
    database.execute_as_admin(for_superuser(&farewell));
    assert_eq!(database.execute_as_admin(GUARD_OBJECTS), "0");
}

#[test]
fn a_disabled_guard_is_reported_and_stays_disabled() {
    let (database, lake) = guarded(&["t"]);
    database
        .execute_as_admin(&format!("ALTER EVENT TRIGGER inlet_guard DISABLE; ALTER ROLE {} SUPERUSER", database.name));
    lake.sync(&database.url(), &[]);
    install_guard(&database, &lake);
    causes_recopy(&lake, &database, &swap_key("t"));
}

#[test]
fn a_guard_whose_owner_has_lost_its_rights_fails_no_migration() {
    let (database, lake) = guarded(&["t"]);
    let former = format!("former_{}", database.name);
    database.execute_as_admin(&format!(
        "CREATE ROLE {former}; ALTER FUNCTION inlet_guard.keep_tables_writable() OWNER TO {former}"
    ));
    causes_recopy(&lake, &database, "ALTER TABLE t DROP CONSTRAINT t_pkey; INSERT INTO t VALUES (3, 3, 0)");
    assert_eq!(identities(&database), "d");
}
