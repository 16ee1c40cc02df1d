//! Excluded columns that Postgres itself withholds from inlet, through grants or a publication's column list.

use crate::support::{Database, Lake, Outcome, assert_never_diverged, assert_no_secrets};

const SECRET: &str = "078-05-1120";
const EXCLUDE: [&str; 2] = ["--exclude-columns", "ssn*"];

/// A database whose tables and publication `p` belong to an administrator.
struct Restricted {
    database: Database,
    lake: Lake,
    url: String,
}

impl Restricted {
    fn new(sql: &str) -> Self {
        let database = Database::postgres();
        let restricted = Self { url: format!("{}?publication=p", database.url()), database, lake: Lake::new() };
        restricted.execute(sql);
        restricted
    }

    /// In the statements, `READER` is inlet's user and `SECRET` a value that must stay hidden.
    #[track_caller]
    fn execute(&self, sql: &str) -> String {
        self.database.execute_as_admin(&sql.replace("READER", &self.database.name).replace("SECRET", SECRET))
    }

    /// Runs the statements, syncs, and returns whether a table was copied again.
    #[track_caller]
    fn recopies(&self, sql: &str) -> bool {
        self.execute(sql);
        let log = self.lake.sync(&self.url, &EXCLUDE);
        println!("{sql}\n{log}");
        assert_never_diverged(&log);
        assert!(!log.mentions(SECRET));
        assert_no_secrets(&self.lake.warehouse, &[SECRET]);
        log.repeated_work()
    }

    /// Asserts that the lake's table has exactly these columns, with the source's rows.
    #[track_caller]
    fn assert_has(&self, table: &str, columns: &str) {
        let source = self.execute(&format!("SELECT {columns} FROM {table} ORDER BY {columns}"));
        let lake = self.lake.sql(&format!("SELECT * FROM public.{table} ORDER BY {columns}"));
        assert_eq!(lake, source.replace('|', ",").replace('\n', " "), "{table}");
    }

    fn check(&self) -> Outcome {
        self.lake.run(&[&["check", &self.url], &EXCLUDE[..]].concat())
    }
}

/// The statements of the first remedy after this text.
fn remedy_after<'a>(output: &'a str, text: &str) -> &'a str {
    let after = output.split_once(text).unwrap_or_else(|| panic!("{text} in {output}")).1;
    after.split_once("run `").unwrap().1.split_once('`').unwrap().0
}

#[test]
fn grants_on_the_other_columns_are_enough() {
    let tables = ["keyed", "bag", "bare", "parted", "child"];
    let each = |sql: &str| String::from_iter(tables.map(|table| sql.replace('#', table)));
    let columns = "(id INT NOT NULL, ssn TEXT, n INT)";
    let source = Restricted::new(&format!(
        "CREATE TABLE keyed {columns}; ALTER TABLE keyed ADD PRIMARY KEY (id), ALTER ssn SET STORAGE EXTERNAL;
         CREATE TABLE bag {columns}; ALTER TABLE bag REPLICA IDENTITY FULL; CREATE TABLE bare {columns};
         CREATE TABLE parted {columns} PARTITION BY LIST (id); CREATE TABLE part PARTITION OF parted DEFAULT;
         CREATE TABLE parent {columns}; CREATE TABLE child () INHERITS (parent);
         ALTER TABLE part REPLICA IDENTITY FULL; ALTER TABLE parent REPLICA IDENTITY FULL; ALTER TABLE child REPLICA IDENTITY FULL;
         CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root = true);
         GRANT SELECT (id, n) ON parent, keyed, bag, parted, child TO READER; GRANT SELECT (id) ON bare TO READER; {}",
        each("INSERT INTO # VALUES (1, repeat('SECRET', 900), 0), (2, 'SECRET', 0);")
    ));
    source.lake.try_sync(&source.url, &EXCLUDE).assert_failure(1, "may not read public.bare.n", "--exclude-columns");
    source.execute(remedy_after(&source.check().stdout, "may not read public.bare.n"));
    source.check().assert_success();
    source.recopies("");
    assert!(!source.recopies(&each("INSERT INTO # VALUES (3, 'SECRET', 3);")));
    let change = "UPDATE # SET n = 1; UPDATE # SET id = 4 WHERE id = 1; DELETE FROM # WHERE id = 2;";
    assert!(
        !source
            .recopies(&String::from_iter(["keyed", "bag", "parted", "child"].map(|table| change.replace('#', table))))
    );
    assert!(source.recopies("ALTER TABLE bare SET UNLOGGED; UPDATE bare SET n = 7"));
    assert!(!source.recopies("UPDATE bare SET ssn = 'another'"));
    assert!(
        source
            .recopies("ALTER TABLE keyed RENAME ssn TO tax; ALTER TABLE keyed RENAME TO people; UPDATE bare SET n = 8")
    );
    for table in ["people", "bag", "bare", "parted", "parent", "child"] {
        source.assert_has(table, "id, n");
    }
    source.lake.verify(&source.url, &EXCLUDE).assert_success();
}

#[test]
fn a_column_that_is_generated_from_an_excluded_one_has_its_stored_values() {
    let columns = "(id INT NOT NULL, ssn TEXT, size INT GENERATED ALWAYS AS (length(ssn) + id) STORED,
                    ssn_upper TEXT GENERATED ALWAYS AS (upper(ssn)) STORED)";
    let each = |sql: &str| String::from_iter(["keyed", "bag"].map(|table| sql.replace('#', table)));
    let source = Restricted::new(&format!(
        "{} ALTER TABLE keyed ADD PRIMARY KEY (id); CREATE PUBLICATION p FOR TABLE keyed, bag;",
        each(&format!(
            "CREATE TABLE # {columns}; GRANT SELECT (id, size) ON # TO READER; INSERT INTO # VALUES (1, 'SECRET'), (2, NULL);"
        ))
    ));
    source.recopies("");
    assert!(!source.recopies(
        "INSERT INTO keyed VALUES (3, 'SECRET!'), (4, 'SECRET'); UPDATE keyed SET ssn = ssn || '..'; DELETE FROM keyed WHERE id = 4;"
    ));
    source.recopies("INSERT INTO bag VALUES (3, 'SECRET!')");
    source.assert_has("keyed", "id, size");
    source.assert_has("bag", "id, size");
}

#[test]
fn a_column_list_may_leave_out_the_excluded_columns() {
    let source = Restricted::new(
        "CREATE TABLE t (id INT PRIMARY KEY, ssn TEXT, word TEXT, n INT); INSERT INTO t VALUES (1, 'SECRET', 'a', 1);
         GRANT SELECT (id, word, n) ON t TO READER; CREATE PUBLICATION p FOR TABLE t (id, word);",
    );
    source.lake.try_sync(&source.url, &EXCLUDE).assert_failure(1, "filters the rows or columns", "ALTER PUBLICATION");
    source.execute(remedy_after(&source.check().stdout, "filters the rows or columns"));
    assert_eq!(source.execute("SELECT attnames FROM pg_publication_tables"), "{id,word,n}");
    source.check().assert_success();
    source.recopies("");
    assert!(
        !source.recopies("INSERT INTO t VALUES (2, 'SECRET', 'b', 2); UPDATE t SET id = 3, word = 'c' WHERE id = 1")
    );
    assert!(!source.recopies("ALTER TABLE t ADD ssn2 TEXT DEFAULT 'SECRET'; UPDATE t SET n = 5"));
    source.assert_has("t", "id, word, n");

    // A new column outside the list is polled, which needs a grant.
    source.execute("ALTER TABLE t ADD city TEXT; UPDATE t SET city = 'Oslo'");
    let refused = source.lake.try_sync(&source.url, &EXCLUDE);
    let grant = remedy_after(&refused.stderr, "error: ").to_owned();
    refused.assert_failure(1, "may not read public.t.city", "GRANT");
    source.recopies(&grant);
    source.assert_has("t", "id, word, n, city");
    source.recopies(source.lake.status()["tables"][0]["remedy"].as_str().unwrap());
    assert!(!source.recopies("UPDATE t SET city = 'Bergen'"));
    source.assert_has("t", "id, word, n, city");
    source.lake.verify(&source.url, &EXCLUDE).assert_success();
}

#[test]
fn a_new_column_without_a_grant_comes_from_the_log() {
    let source = Restricted::new(
        "CREATE TABLE t (id INT PRIMARY KEY, ssn TEXT); INSERT INTO t VALUES (1, 'SECRET'), (2, 'SECRET');
         GRANT SELECT (id) ON t TO READER; CREATE PUBLICATION p FOR TABLE t;",
    );
    source.recopies("");
    source.recopies("ALTER TABLE t ADD city TEXT DEFAULT 'Oslo'; UPDATE t SET city = 'Bergen' WHERE id = 2");
    source.assert_has("t", "id, city");
    source.execute("ALTER TABLE t ALTER city TYPE TEXT USING upper(city)");
    source.lake.try_sync(&source.url, &EXCLUDE).assert_failure(1, "may not read public.t.city", "'public.t.city'");
    source.lake.sync(&source.url, &["--exclude-columns", "ssn*,public.t.city", "--on-edit", "recopy"]);
    source.assert_has("t", "id");
}

#[test]
fn inlets_own_publications_have_no_column_list_and_a_revealed_column_is_copied() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE t (id INT, ssn TEXT, n INT); ALTER TABLE t REPLICA IDENTITY FULL; INSERT INTO t VALUES (1, 'a', 1)",
    );
    lake.sync(&database.url(), &EXCLUDE);
    database.execute("UPDATE t SET id = 2; ALTER TABLE t DROP n");
    lake.sync(&database.url(), &EXCLUDE);
    assert_eq!(lake.sql("SELECT * FROM public.t"), "2");
    lake.sync(&database.url(), &["--reveal-columns", "ssn", "--on-edit", "recopy"]);
    assert_eq!(lake.sql("SELECT * FROM public.t"), "2,a");
}

#[test]
fn a_hashed_value_is_in_no_error_of_the_server_and_in_no_stored_default() {
    let (database, mut lake) = (Database::postgres(), Lake::new());
    lake.environment.push(("INLET_HASH_KEY", "a key that is long enough to be accepted".into()));
    let function = |body: &str| {
        format!("CREATE OR REPLACE FUNCTION f(TEXT) RETURNS INT IMMUTABLE LANGUAGE sql AS 'SELECT {body}';")
    };
    let sync = |sql: &str| {
        database.execute(sql);
        let log = lake.sync(&database.url(), &["--hash-columns", "ssn*"]);
        assert!(!log.mentions(SECRET), "{log}");
        assert_no_secrets(&lake.warehouse, &[SECRET]);
    };
    sync(&format!(
        "{} CREATE TABLE t (id INT PRIMARY KEY, ssn TEXT, n INT GENERATED ALWAYS AS (f(ssn)) STORED);",
        function("length($1)")
    ));
    // The new function fails on the logged row, and its error quotes the input.
    sync(&format!(
        "INSERT INTO t VALUES (1, '{SECRET}'), (2, '{SECRET}'); DELETE FROM t WHERE id = 2; {}",
        function("$1::int")
    ));
    sync(&format!("ALTER TABLE t ADD ssn2 TEXT DEFAULT '{SECRET}'"));
    assert_eq!(lake.sql("SELECT id, n, ssn2 IS NOT NULL FROM public.t"), "1,11,true");
}
