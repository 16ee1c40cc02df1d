//! Columns that flags or a transform hide, and what becomes of them when the source or the rules change.

use hmac::{Hmac, KeyInit, Mac};
use mongodb::bson::doc;
use serde_json::json;

use crate::support::{Database, Lake, MongoDatabase, PipelineFixture, assert_no_secrets, wait_until};

pub const KEY: &str = "pepper";
const FLAGS: [&str; 4] = ["--hash-columns", "users.ssn", "--exclude-columns", "password,*_token"];
const USERS: &str = "
    CREATE TABLE users (id int PRIMARY KEY, name varchar(20), ssn varchar(20), password varchar(20), api_token text);
    INSERT INTO users VALUES (1, 'ann', 'SECRET-1', 'SECRET-2', 'SECRET-3'), (2, 'bob', NULL, NULL, NULL);";
const PROJECTION: &str = "transform: [{source-table: DB.users, projection: 'id, name, HASH(ssn) AS ssn'}]";

pub fn hash(text: &str) -> String {
    let mac = Hmac::<sha2::Sha256>::new_from_slice(KEY.as_bytes()).unwrap().chain_update(text).finalize();
    mac.into_bytes().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn keyed_lake() -> Lake {
    let mut lake = Lake::new();
    lake.environment.push(("INLET_HASH_KEY", KEY.into()));
    lake
}

pub fn keyed(database: Database, sql: &str) -> PipelineFixture {
    let mut fixture = PipelineFixture::new(database, sql);
    fixture.lake.environment.push(("INLET_HASH_KEY", KEY.into()));
    fixture
}

#[track_caller]
fn sync(fixture: &PipelineFixture, sql: &str, flags: &[&str]) {
    fixture.database.execute(sql);
    let log = fixture.lake.sync(&fixture.database.url(), flags);
    assert!(!log.mentions("SECRET"), "{log}");
}

fn flags_hide_columns_while_others_come_and_go(database: Database) {
    let fixture = keyed(database, &format!("{USERS} CREATE TABLE forms (id int PRIMARY KEY, ssn varchar(20));"));
    let (lake, url) = (&fixture.lake, fixture.database.url());
    sync(&fixture, "INSERT INTO forms VALUES (1, 'blank');", &FLAGS);
    assert_eq!(fixture.rows("DB.users"), format!("1,ann,{} 2,bob,", hash("SECRET-1")));
    assert_eq!(fixture.rows("DB.forms"), "1,blank");

    let changes = "ALTER TABLE users ADD city varchar(20), ADD reset_token text, DROP name;
                   UPDATE users SET ssn = 'SECRET-4', city = 'Oslo', reset_token = 'SECRET-5' WHERE id = 2;";
    sync(&fixture, changes, &FLAGS);
    let rows = format!("1,{}, 2,{},Oslo", hash("SECRET-1"), hash("SECRET-4"));
    assert_eq!(fixture.rows("DB.users"), rows);
    assert_eq!(lake.status()["hidden_columns"][fixture.database.lake_table("users.ssn")], "hash");

    // The lake remembers the masks, so neither a run nor a comparison needs the flags again.
    sync(&fixture, "ALTER TABLE users RENAME COLUMN password TO pw; UPDATE users SET pw = 'SECRET-6';", &[]);
    assert_eq!(fixture.rows("DB.users"), rows);
    lake.verify(&url, &[]).assert_success();
    fixture.database.execute_unlogged("UPDATE users SET ssn = 'SECRET-7', pw = 'SECRET-8' WHERE id = 1;");
    let differing = lake.verify(&url, &FLAGS);
    assert!(differing.code == Some(1) && differing.stdout.contains("differs in ssn\n"), "{}", differing.stdout);
    lake.verify(&url, &[&FLAGS[..], &["--repair"]].concat()).assert_success();
    assert!(fixture.rows("DB.users").contains(&hash("SECRET-7")));
    assert_no_secrets(&lake.warehouse, &["SECRET", KEY]);
}

#[test]
fn postgres_flags_hide_columns_while_others_come_and_go() {
    flags_hide_columns_while_others_come_and_go(Database::postgres());
}

#[test]
fn mysql_flags_hide_columns_while_others_come_and_go() {
    flags_hide_columns_while_others_come_and_go(Database::mysql());
}

#[test]
fn a_rule_that_would_hide_nothing_is_refused_before_anything_is_written() {
    let fixture = keyed(Database::postgres(), USERS);
    let (lake, url) = (&fixture.lake, fixture.database.url());
    let hashing = r"projection: '\*, HASH(ssn) AS ssn'";
    for (rules, cause, remedy) in [
        (format!("{{source-table: DB.user, {hashing}}}"), "`public.user` matches none", "`public.users`?"),
        (
            format!("{{source-table: 'DB.users, DB.x', {hashing}}}"),
            "`public.x` matches none",
            "--allow-unmatched-rules",
        ),
        ("{source-table: DB.user, filter: id > 1}".into(), "matches none", "did you mean"),
        (
            format!(r"{{source-table: DB.\.*, filter: id > 0}}, {{source-table: DB.users, {hashing}}}"),
            "would hide",
            "first",
        ),
        (
            format!("{{source-table: DB.users, projection: 'id, ssn'}}, {{source-table: DB.users, {hashing}}}"),
            "never",
            "before",
        ),
    ] {
        fixture.write_pipeline(&format!("transform: [{rules}]")).try_run(&[]).assert_failure(2, cause, remedy);
    }
    lake.try_sync(&url, &["--exclude-columns", "pasword"]).assert_failure(
        2,
        "`pasword` is to be left out",
        "`password`?",
    );
    lake.try_sync(&url, &["--hash-columns", "user.ssn"]).assert_failure(2, "none of the source's tables", "users.ssn");
    lake.try_sync(&url, &["--exclude-columns", ""]).assert_failure(2, "is not like password", "correct");
    lake.try_sync(&url, &["--exclude-columns", "id"]).assert_failure(2, "is in the key", "--hash-columns");
    Lake::new().try_sync(&url, &FLAGS).assert_failure(2, "needs a key", "INLET_HASH_KEY");
    assert!(!std::path::Path::new(&lake.warehouse).exists());

    let flags = ["--hash-columns", "id,SSN", "--exclude-columns", "password,*token,cvv", "--allow-unmatched-rules"];
    sync(&fixture, "", &flags);
    sync(&fixture, "ALTER TABLE users ADD cvv text DEFAULT 'SECRET-4'; DELETE FROM users WHERE id = 2;", &flags);
    assert_eq!(fixture.rows("DB.users"), format!("{},ann,{}", hash("1"), hash("SECRET-1")));
}

#[test]
fn a_wildcard_does_not_undo_an_earlier_mask() {
    let fixture = keyed(Database::postgres(), "CREATE TABLE t (id int PRIMARY KEY, ssn text);");
    fixture.write_pipeline(r"transform: [{source-table: DB.t, projection: 'HASH(ssn) AS ssn, \*'}]");
    fixture.execute_and_run("INSERT INTO t VALUES (1, 'SECRET-1');");
    assert_eq!(fixture.rows("DB.t"), format!("{},1", hash("SECRET-1")));
}

fn a_transform_outlasts_renames(database: Database) {
    let fixture = keyed(database, USERS);
    fixture.write_pipeline(PROJECTION).execute_and_run("");
    fixture.execute_and_run(
        "ALTER TABLE users RENAME COLUMN ssn TO tax_id; UPDATE users SET tax_id = 'SECRET-4' WHERE id = 2;",
    );
    let rows = format!("1,ann,{} 2,bob,{}", hash("SECRET-1"), hash("SECRET-4"));
    assert_eq!(fixture.rows("DB.users"), rows);
    fixture.execute_and_run("ALTER TABLE users RENAME TO people; ALTER TABLE people RENAME COLUMN tax_id TO tin;");
    fixture.execute_and_run("ALTER TABLE people ADD pin text; UPDATE people SET pin = 'SECRET-5';");
    assert_eq!(fixture.rows("DB.people"), rows);
    fixture.lake.run(&["verify", "p.yaml"]).assert_success();

    // The user brings the file up to date, which changes no row.
    fixture.write_pipeline(&PROJECTION.replace("users", "people")).execute_and_run("DELETE FROM people WHERE id = 2;");
    assert_eq!(fixture.rows("DB.people"), format!("1,ann,{}", hash("SECRET-1")));
    assert_no_secrets(&fixture.lake.warehouse, &["SECRET"]);
}

#[test]
fn postgres_transform_outlasts_renames() {
    a_transform_outlasts_renames(Database::postgres());
}

#[test]
fn mysql_transform_outlasts_renames() {
    a_transform_outlasts_renames(Database::mysql());
}

#[test]
fn a_lost_slot_is_no_reason_to_run_without_the_file() {
    let fixture = keyed(Database::postgres(), USERS);
    fixture.write_pipeline(PROJECTION).execute_and_run("");
    fixture.database.execute(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()",
    );
    fixture.lake.try_sync(&fixture.database.url(), &[]).assert_failure(2, "`projection`", "--on-edit");
    fixture.execute_and_run("INSERT INTO users (id, name, password) VALUES (3, 'cy', 'SECRET-4');");
    assert_eq!(fixture.rows("DB.users"), format!("1,ann,{} 2,bob, 3,cy,", hash("SECRET-1")));
    assert_no_secrets(&fixture.lake.warehouse, &["SECRET"]);
}

#[test]
fn a_later_table_with_a_hidden_name_gets_the_mask_until_the_user_decides() {
    let fixture = keyed(Database::postgres(), USERS);
    let flags = ["--hash-columns", "users.ssn", "--exclude-columns", "users.password,users.api_token"];
    sync(&fixture, "", &flags);
    let later = "CREATE TABLE backup AS SELECT id, ssn, password FROM users WHERE id = 1;
                 CREATE TABLE weak (password text PRIMARY KEY, uses int); INSERT INTO weak VALUES ('qwerty', 9);
                 CREATE TABLE leaked AS SELECT password, api_token FROM users;
                 CREATE TABLE plain (id int PRIMARY KEY, name text, note text); INSERT INTO plain VALUES (1, 'a', 'b');";
    let url = fixture.database.url();
    for sql in [later, "INSERT INTO weak VALUES ('letmein', 8);"] {
        fixture.database.execute(sql);
        fixture.lake.try_sync(&url, &flags).assert_failure(1, "public.leaked", "--reveal-columns");
    }
    assert_eq!(
        [fixture.rows("DB.backup"), fixture.rows("DB.plain")],
        [format!("1,{}", hash("SECRET-1")), "1,a,b".into()]
    );
    assert_no_secrets(&fixture.lake.warehouse, &["SECRET", "qwerty", "letmein"]);

    let remedy = "`--reveal-columns 'public.weak.password' --on-edit recopy`";
    let warnings = fixture.lake.status()["warnings"].to_string();
    assert!(warnings.contains(remedy) && warnings.contains("'public.leaked.password'"), "{warnings}");
    // Revealing one column lifts no other mask, even though this run lacks the flags for the other masks.
    sync(&fixture, "DROP TABLE leaked;", &["--reveal-columns", "public.weak.password", "--on-edit", "recopy"]);
    fixture.lake.verify(&url, &[]).assert_success();
    assert_eq!(fixture.rows("DB.weak"), "letmein,8 qwerty,9");
    assert_no_secrets(&fixture.lake.warehouse, &["SECRET"]);
}

/// The table `everyone` also has the rows of `east` and `west`.
fn tables_that_share_rows_share_masks(database: Database, tables: &str) {
    let rows = "INSERT INTO east (id, ssn) VALUES (1, 'SECRET-1'); INSERT INTO west (id, ssn) VALUES (2, 'SECRET-2');";
    let fixture = keyed(database, &format!("{tables} {rows}"));
    let (url, everyone) = (fixture.database.url(), fixture.database.lake_table("everyone"));
    let hashed = format!("1,{} 2,{}", hash("SECRET-1"), hash("SECRET-2"));
    for rule in ["everyone.ssn", "west.ssn"] {
        let lake = keyed_lake();
        lake.sync(&url, &["--hash-columns", rule]);
        assert_eq!(lake.sql(&format!("SELECT * FROM {everyone} ORDER BY id")), hashed);
        assert_no_secrets(&lake.warehouse, &["SECRET"]);
        lake.verify(&url, &[]).assert_success();
    }
    sync(&fixture, "", &[]);
    sync(&fixture, "", &["--exclude-columns", "everyone.ssn", "--on-edit", "recopy"]);
    assert_eq!(["DB.everyone", "DB.east"].map(|table| fixture.rows(table)), ["1 2", "1"]);
}

#[test]
fn a_postgres_parent_and_its_children_share_masks() {
    let tables = "CREATE TABLE everyone (id int, ssn text); CREATE TABLE east (PRIMARY KEY (id)) INHERITS (everyone);
                  CREATE TABLE west (note text) INHERITS (everyone);";
    tables_that_share_rows_share_masks(Database::postgres(), tables);
}

#[test]
fn a_merge_table_and_its_members_share_masks() {
    let tables = "CREATE TABLE east (id INT PRIMARY KEY, ssn VARCHAR(20)) ENGINE = MyISAM; CREATE TABLE west LIKE east;
                  CREATE TABLE everyone (id INT PRIMARY KEY, ssn VARCHAR(20)) ENGINE = MERGE UNION = (east, west);";
    tables_that_share_rows_share_masks(Database::mysql(), tables);
}

#[test]
fn a_backup_keeps_the_mask_of_a_column_that_the_transform_passes_on() {
    for tables in ["DB.users", r"DB.\.*"] {
        let fixture = keyed(Database::postgres(), USERS);
        fixture.write_pipeline(&format!(
            "  columns.hash: users.ssn\ntransform: [{{source-table: {tables}, projection: 'id, ssn'}}]"
        ));
        fixture.execute_and_run("");
        fixture.execute_and_run("CREATE TABLE backup AS SELECT * FROM users WHERE id = 1;");
        assert_eq!(fixture.rows("DB.backup"), format!("1,{}", hash("SECRET-1")));
        assert_no_secrets(&fixture.lake.warehouse, &["SECRET"]);
    }
}

#[test]
fn a_copy_that_replaces_a_masked_table_keeps_the_masks_under_new_names() {
    let fixture = keyed(Database::postgres(), USERS);
    sync(&fixture, "", &FLAGS);
    let migration = "CREATE TABLE people AS SELECT * FROM users WHERE id = 1; DROP TABLE users;
                     ALTER TABLE people RENAME ssn TO tax_id; CREATE TABLE notes AS SELECT 1 AS id, 'seen' AS note;";
    sync(&fixture, migration, &FLAGS);
    assert_eq!(fixture.rows("DB.people"), format!("1,ann,{}", hash("SECRET-1")));
    assert_eq!(fixture.rows("DB.notes"), "1,seen");
    assert_no_secrets(&fixture.lake.warehouse, &["SECRET"]);
}

#[test]
fn the_online_change_of_an_unrelated_table_leaves_its_columns_alone() {
    let fixture = keyed(Database::mysql(), &format!("{USERS} CREATE TABLE forms (id int PRIMARY KEY, ssn text);"));
    sync(&fixture, "INSERT INTO forms VALUES (1, 'blank');", &FLAGS);
    sync(&fixture, "CREATE TABLE _forms_new LIKE forms; INSERT INTO _forms_new SELECT * FROM forms;", &FLAGS);
    sync(&fixture, "RENAME TABLE forms TO _forms_old, _forms_new TO forms; DROP TABLE _forms_old;", &FLAGS);
    assert_eq!(fixture.rows("DB.forms"), "1,blank");
}

#[test]
fn the_helper_tables_that_a_pipeline_starts_with_have_the_masks_of_their_original() {
    for rules in [PROJECTION, "  columns.hash: users.ssn\n  columns.exclude: users.password, users.api_token"] {
        let fixture = keyed(Database::mysql(), &format!("{USERS} CREATE TABLE _users_old AS SELECT * FROM users;"));
        fixture.write_pipeline(rules).execute_and_run("");
        fixture.execute_and_run("UPDATE _users_old SET ssn = 'SECRET-4' WHERE id = 2;");
        assert_eq!(fixture.rows("DB._users_old"), format!("1,ann,{} 2,bob,{}", hash("SECRET-1"), hash("SECRET-4")));
        assert_no_secrets(&fixture.lake.warehouse, &["SECRET"]);
    }
}

#[test]
fn unrelated_tables_and_shifted_columns_take_no_mask() {
    let fixture = keyed(
        Database::mysql(),
        "CREATE TABLE tags (id int PRIMARY KEY, a int, name text, b int); INSERT INTO tags VALUES (1, 1, 'SECRET', 2);
         CREATE TABLE sales (n int PRIMARY KEY, city int NOT NULL);",
    );
    fixture.write_pipeline(
        "transform: [{source-table: DB.tags, projection: 'id, b', filter: id < 5},
                     {source-table: DB.sales, projection: city, primary-keys: city}]",
    );
    fixture.execute_and_run("");
    fixture.execute_and_run(
        "ALTER TABLE tags DROP a, ADD z timestamp DEFAULT now();
         CREATE TABLE products (n int PRIMARY KEY, id int, b int, price int); INSERT INTO products VALUES (9, 9, 1, 5);",
    );
    assert_eq!([fixture.rows("DB.tags"), fixture.rows("DB.products")], ["1,2", "9,9,1,5"]);
}

#[test]
fn a_renamed_table_does_not_shed_its_filter_with_a_column() {
    let fixture = keyed(Database::postgres(), USERS);
    fixture
        .write_pipeline("transform: [{source-table: DB.users, projection: 'id, name', filter: id > 1}]")
        .execute_and_run("");
    fixture.execute_and_run("ALTER TABLE users RENAME TO people");
    assert!(fixture.lake.status()["warnings"].to_string().contains("public.people has the transform of public.users"));
    fixture.database.execute("ALTER TABLE people DROP name");
    fixture.try_run(&[]).assert_failure(2, "no column `name`", "");
    assert_eq!(fixture.rows("DB.people"), "2,bob");
}

#[test]
fn a_later_table_of_messages_inherits_only_if_it_may_be_a_copy() {
    let (lake, flags) = (keyed_lake(), ["--exclude-columns", "users.name"]);
    lake.write("in/users.jsonl", r#"{"id": 1, "name": "SECRET-1", "city": "Oslo"}"#);
    lake.sync("in", &flags);
    lake.write("in/products.jsonl", r#"{"id": 2, "name": "tea", "price": 3}"#);
    lake.write("in/backup.jsonl", r#"{"id": 1, "name": "SECRET-1"}"#);
    lake.sync("in", &flags);
    assert_eq!(
        ["products", "backup"].map(|table| lake.sql(&format!("SELECT * FROM default.{table}"))),
        ["2,tea,3", "1"]
    );
}

#[test]
fn starting_to_hide_a_column_is_an_edit() {
    let fixture = keyed(Database::postgres(), USERS);
    sync(&fixture, "", &[]);
    fixture.lake.try_sync(&fixture.database.url(), &FLAGS).assert_failure(2, "the hidden columns", "--on-edit recopy");
    sync(&fixture, "", &[&FLAGS[..], &["--on-edit", "recopy"]].concat());
    assert_eq!(fixture.rows("DB.users"), format!("1,ann,{} 2,bob,", hash("SECRET-1")));
    let mut other_key = fixture.lake.command(&["sync", &fixture.database.url(), "lake", "--once"]);
    crate::support::Outcome::from_command(other_key.env("INLET_HASH_KEY", "salt"), "").assert_failure(
        2,
        "`hash-key`",
        "--on-edit",
    );
}

#[test]
fn an_error_names_the_row_and_not_its_hidden_value() {
    let fixture = keyed(Database::postgres(), USERS);
    let outcome = fixture
        .write_pipeline("transform: [{source-table: DB.users, projection: 'id, CAST(SUBSTR(ssn, 1) AS INT) AS n'}]")
        .try_run(&[]);
    assert!(!outcome.stderr.contains("SECRET"), "{}", outcome.stderr);
    outcome.assert_failure(1, "where id is `1`", "CAST");
    assert_no_secrets(fixture.lake.folder.path(), &["SECRET"]);
}

#[test]
fn a_hidden_key_stays_out_of_checkpoints_and_staged_copies() {
    let fixture = keyed(
        Database::postgres(),
        "CREATE TABLE t (ssn text PRIMARY KEY, city int, n int);
         INSERT INTO t SELECT 'SECRET-' || n, n % 2, 1 FROM generate_series(1, 400) n;",
    );
    fixture.write_pipeline(
        "transform:
           - {source-table: DB.t, projection: 'city, n', primary-keys: city,
              table-options: 'merge-engine=aggregation,fields.n.aggregate-function=sum'}",
    );
    fixture.database.execute("ALTER TABLE t REPLICA IDENTITY FULL");
    let running = fixture.lake.start(&["run", "p.yaml", "--copy-rate", "20", "--checkpoint-interval", "100ms"]);
    wait_until("a checkpoint has part of the copy", || {
        fixture.lake.status()["tables"][0]["copied_rows"].as_u64() > Some(20)
    });
    running.stop();
    assert_no_secrets(&fixture.lake.warehouse, &["SECRET"]);
    fixture.execute_and_run("");
    assert_eq!(fixture.rows("DB.t"), "0,200 1,200");
}

#[test]
fn hidden_values_of_any_type_stay_out_of_the_unfit_column() {
    let fixture = keyed(
        Database::postgres(),
        "CREATE TABLE t (id int PRIMARY KEY, n numeric(5, 2), salary numeric(5, 2), born date, tags text[], pin bytea);
         INSERT INTO t VALUES (1, 'NaN', 'NaN', '1990-02-03', '{SECRET}', 'SECRET');",
    );
    sync(&fixture, "", &["--exclude-columns", "salary", "--hash-columns", "born,tags,pin"]);
    let row = fixture.lake.try_sql("SELECT born, pin, _unfit FROM public.t", "jsonl").assert_success().stdout;
    assert!(row.contains(&hash("1990-02-03")) && row.contains(&hash("SECRET")), "{row}");
    assert!(row.contains("NaN") && !row.contains("salary"), "{row}");
    assert_no_secrets(&fixture.lake.warehouse, &["SECRET"]);
}

#[test]
fn fields_of_messages_are_hidden_whenever_they_first_come() {
    let lake = keyed_lake();
    let flags = ["--primary-key", "id", "--hash-columns", "ssn", "--exclude-columns", "*_token"];
    lake.append("in.jsonl", [json!({"id": 1, "ssn": 123456789, "api_token": "SECRET-1"})]);
    lake.try_sync("in.jsonl", &["--hash-columns", "snn"]).assert_failure(2, "`snn` is to be hashed", "`ssn`?");
    lake.try_sync("in.jsonl", &["--exclude-columns", "*"]).assert_failure(
        2,
        "is all that is left of its table",
        "--hash-columns",
    );
    lake.sync("in.jsonl", &flags);
    lake.append("in.jsonl", [json!({"id": 2, "ssn": "SECRET-2", "Reset_Token": "SECRET-3", "city": "Oslo"})]);
    lake.sync("in.jsonl", &flags[..2]);
    let rows = format!("1,{}, 2,{},Oslo", hash("123456789"), hash("SECRET-2"));
    assert_eq!(lake.sql("SELECT * FROM default.in ORDER BY id"), rows);
    assert_no_secrets(&lake.warehouse, &["SECRET", "123456789"]);
}

#[test]
fn a_renamed_collection_keeps_its_masks() {
    let (database, lake) = (MongoDatabase::shared(), keyed_lake());
    let flags = ["--hash-columns", "users.ssn", "--exclude-columns", "users.pass*"];
    database.insert("users", [doc! {"_id": 1, "ssn": "SECRET-1", "password": "SECRET-2"}]);
    lake.sync(&database.url(), &flags);
    database.server.run("admin", doc! {"renameCollection": database.table("users"), "to": database.table("people")});
    database.insert("people", [doc! {"_id": 2, "ssn": "SECRET-3", "passphrase": "SECRET-4"}]);
    lake.sync(&database.url(), &flags);
    let rows = lake.sql(&format!("SELECT * FROM {} ORDER BY _id", database.table("people")));
    assert_eq!(rows, format!("1,{} 2,{}", hash("SECRET-1"), hash("SECRET-3")));
    lake.verify(&database.url(), &flags).assert_success();
    assert_no_secrets(&lake.warehouse, &["SECRET"]);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn pt_online_schema_change_leaks_nothing() {
    let flags = "  columns.hash: users.ssn\n  columns.exclude: users.password, users.api_token";
    for (rules, hashed_column) in [(PROJECTION, "ssn"), (flags, "tax_id")] {
        let fixture = keyed(Database::mysql(), USERS);
        let (database, lake) = (&fixture.database, &fixture.lake);
        fixture.write_pipeline(rules).execute_and_run("");
        let running = lake.start(&["run", "p.yaml", "--checkpoint-interval", "100ms"]);
        let load = database.start_workload(|n| {
            format!("REPLACE INTO users (id, password) VALUES ({}, 'SECRET-{n}'); DO SLEEP(0.02);", n % 50 + 3)
        });
        let alter = |change, options| database.server.alter_online(&database.name, "users", change, options);
        alter("ADD INDEX (name)", &["--chunk-size=1", "--sleep=0.3"]);
        alter("CHANGE ssn tax_id varchar(30)", &["--no-check-alter", "--no-drop-old-table", "--sleep=0.3"]);
        drop(load);
        database.execute("UPDATE users SET tax_id = 'SECRET-9' WHERE id = 2;");
        let query = format!("SELECT id, name, {hashed_column} FROM {} WHERE id = 2", database.lake_table("users"));
        lake.wait_for(&query, &format!("2,bob,{}", hash("SECRET-9")));
        assert!(!running.stop().mentions("SECRET"));
        lake.run(&["verify", "p.yaml"]).assert_success();
        assert_no_secrets(&lake.warehouse, &["SECRET"]);
    }
}
