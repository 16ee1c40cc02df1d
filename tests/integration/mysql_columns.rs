//! inlet never queries excluded columns of MySQL and MariaDB, so its user needs no privilege to read them.

use crate::support::{Database, Engine, Lake, Log, Server, assert_no_secrets};

const SECRET: &str = "s3cret-4711";
const EXCLUDE: [&str; 2] = ["--exclude-columns", "users.ssn,users.token"];

fn create_users(database: &Database) {
    database.execute(&format!(
        "CREATE TABLE teams (id INT PRIMARY KEY); INSERT INTO teams VALUES (1), (2), (3);
         CREATE TABLE users (id INT PRIMARY KEY, ssn VARCHAR(20), name VARCHAR(20), team INT, token TEXT,
           FOREIGN KEY (team) REFERENCES teams (id) ON DELETE CASCADE);
         INSERT INTO users SELECT id, '{SECRET}', 'first', id, '{SECRET}' FROM teams;"
    ));
}

/// Runs `sql`, syncs, and compares the columns that the lake should have.
#[track_caller]
fn sync_after(lake: &Lake, database: &Database, sql: &str, columns: &str) -> Log {
    database.execute(sql);
    let log = lake.sync(&database.url(), &EXCLUDE);
    println!("{log}");
    let expected = database.execute(&format!("SELECT {columns} FROM users ORDER BY id"));
    let found = lake.sql(&format!("SELECT * FROM {}.users ORDER BY id", database.name));
    assert_eq!(found, expected.replace('\t', ",").replace('\n', " "), "{sql}");
    assert!(!log.mentions(SECRET), "{log}");
    log
}

#[test]
fn grants_on_the_other_columns_are_enough() {
    for database in [Database::new(Server::mysql(&[])), Database::new(Server::mariadb(&[]))] {
        let (lake, url, user) = (Lake::new(), database.url(), &database.name);
        create_users(&database);
        database.execute(&format!(
            "GRANT SELECT (id, name, team) ON users TO {user}; GRANT SELECT ON teams TO {user}; REVOKE SELECT ON {user}.* FROM {user};"
        ));
        lake.try_sync(&url, &[]).assert_failure(1, "only some of its columns", "--exclude-columns");
        let advice = lake.run(&[&["check", &url], &EXCLUDE[..]].concat()).assert_success().stdout;
        let sync = |sql: &str| sync_after(&lake, &database, sql, "id, name, team");
        sync("");
        let writes = format!(
            "INSERT INTO users VALUES (4, '{SECRET}', 'fourth', 1, NULL); UPDATE users SET name = 'new', ssn = NULL WHERE id = 2;
             SET binlog_row_image = MINIMAL; UPDATE users SET token = 'x' WHERE id = 3; DELETE FROM users WHERE id = 1;"
        );
        assert!(!sync(&writes).repeated_work());
        // MariaDB does not show this user the foreign key.
        let is_mariadb = database.server.engine == Engine::MariaDb;
        assert_eq!(sync("DELETE FROM teams WHERE id = 1").repeated_work(), is_mariadb);
        if is_mariadb {
            database.execute(
                advice.lines().find_map(|line| line.get(line.find("GRANT SHOW VIEW")?..line.len() - 1)).unwrap(),
            );
        }
        sync("ALTER TABLE users MODIFY token TEXT FIRST; UPDATE users SET name = 'moved';");
        assert!(!sync("UPDATE users SET name = 'last'; DELETE FROM teams WHERE id = 2;").repeated_work());
        assert!(sync("ALTER TABLE users ADD age INT DEFAULT 30").warned_about("GRANT SELECT (`age`)"));
        sync_after(&lake, &database, &format!("GRANT SELECT (age) ON users TO {user}"), "id, name, team, age");
        lake.verify(&url, &EXCLUDE).assert_success();
        assert_no_secrets(&lake.warehouse, &[SECRET]);
    }
}

#[test]
fn a_column_that_is_neither_granted_nor_excluded_fails_its_table() {
    let (database, lake) = (Database::new(Server::mariadb(&[])), Lake::new());
    let user = &database.name;
    create_users(&database);
    database.execute(&format!(
        "GRANT SELECT (id, team), REFERENCES ON users TO {user}; REVOKE SELECT ON {user}.* FROM {user};"
    ));
    let refused = lake.try_sync(&database.url(), &EXCLUDE);
    let grant = refused.stderr.split_once("help: run `").unwrap().1.trim_end().trim_end_matches('`').to_owned();
    refused.assert_failure(1, "denied", "GRANT SELECT (`id`, `name`, `team`)");
    sync_after(&lake, &database, &grant, "id, name, team");
}

#[test]
fn an_excluded_value_is_neither_asked_for_nor_stored() {
    let options = ["--general-log", "--log-output=TABLE", "--binlog-rows-query-log-events"];
    let (database, lake) = (Database::new(Server::mysql(&options)), Lake::new());
    create_users(&database);
    let sync = |sql: &str| sync_after(&lake, &database, sql, "id, name, team");
    sync("");
    sync(&format!("SET binlog_format = STATEMENT; UPDATE users SET name = 'logged' WHERE ssn = '{SECRET}';"));
    // A checkpoint would store the events of a prepared transaction in Base64, in which `qqq` becomes `cXFx`.
    sync(&format!(
        "XA START 'x'; INSERT INTO users VALUES (9, '{SECRET}', 'xa', 1, REPEAT('q', 30)); XA END 'x'; XA PREPARE 'x';"
    ));
    assert_no_secrets(&lake.warehouse, &[SECRET, "cXFxcXFxcXFx"]);
    sync("XA COMMIT 'x'");
    lake.verify(&database.url(), &EXCLUDE).assert_success();
    let queries =
        format!("SELECT count(*) FROM mysql.general_log WHERE user_host LIKE '{}%' AND argument LIKE", database.name);
    assert_ne!(database.execute(&format!("{queries} '%`name`%'")), "0");
    assert_eq!(database.execute(&format!("{queries} '%`ssn`%'")), "0");
}

#[test]
fn a_table_that_is_renamed_with_its_hidden_column_while_the_pipeline_is_down_keeps_it_hidden() {
    let (database, lake) = (Database::mariadb(), Lake::new());
    create_users(&database);
    lake.sync(&database.url(), &EXCLUDE);
    database.execute(
        "RENAME TABLE users TO people; ALTER TABLE people RENAME COLUMN ssn TO tax_id, RENAME COLUMN token TO pass;",
    );
    lake.sync(&database.url(), &EXCLUDE);
    assert_eq!(lake.sql(&format!("SELECT * FROM {}.people WHERE id = 1", database.name)), "1,first,1");
    assert_no_secrets(&lake.warehouse, &[SECRET]);
}

#[test]
fn a_backup_with_the_old_names_does_not_clear_a_table_that_was_renamed_during_a_gap() {
    let (database, lake) = (Database::new(Server::mysql(&[])), Lake::new());
    create_users(&database);
    lake.sync(&database.url(), &EXCLUDE);
    database.execute(
        "CREATE TABLE backup LIKE users; INSERT INTO backup SELECT * FROM users; RENAME TABLE users TO people;
         ALTER TABLE people RENAME COLUMN ssn TO tax_id, RENAME COLUMN token TO pass;",
    );
    database.purge_log();
    lake.sync(&database.url(), &EXCLUDE);
    assert_eq!(lake.sql(&format!("SELECT * FROM {}.people WHERE id = 1", database.name)), "1,first,1");
    assert_no_secrets(&lake.warehouse, &[SECRET]);
}
