//! Exactly once without a key: a ledger table has duplicate rows, which cascades delete. Its totals must balance at
//! every read while inlet is killed repeatedly.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::{Database, Lake, Reader, assert_mirrors, assert_never_diverged, seed};

fn balances_through_kills(database: Database) {
    let (lake, mut random) = (Lake::new(), StdRng::seed_from_u64(seed()));
    let (identity, pause) = match database.is_postgres() {
        true => ("ALTER TABLE entries REPLICA IDENTITY FULL;", "SELECT pg_sleep(0.005)"),
        false => ("", "DO SLEEP(0.005)"),
    };
    database.execute(&format!(
        "CREATE TABLE accounts (id INT PRIMARY KEY, total INT); INSERT INTO accounts VALUES (0, 0), (1, 0), (2, 0), (3, 0), (4, 0);
         CREATE TABLE entries (account INT, amount INT, FOREIGN KEY (account) REFERENCES accounts (id) ON DELETE CASCADE); {identity}"
    ));
    lake.sync(&database.url(), &[]);
    let load = database.start_workload(move |round| {
        let (id, amount) = (round % 5, 1 + round % 3);
        let more = match round % 23 {
            7 => format!("DELETE FROM accounts WHERE id = {id}; INSERT INTO accounts VALUES ({id}, 0);"),
            11 | 19 => format!("UPDATE entries SET amount = -amount WHERE account = {id}; UPDATE accounts SET total = -total WHERE id = {id};"),
            _ => String::new(),
        };
        format!(
            "BEGIN; INSERT INTO entries VALUES ({id}, {amount}); UPDATE accounts SET total = total + {amount} WHERE id = {id}; {more} COMMIT; {pause};"
        )
    });
    let [accounts, entries] = ["accounts", "entries"].map(|table| database.lake_table(table));
    let difference =
        format!("SELECT sum(n) FROM (SELECT total AS n FROM {accounts} UNION ALL SELECT -amount FROM {entries})");
    for _ in 0..12 {
        let mut running = lake.start_sync(&database.url(), &[]);
        std::thread::sleep(Duration::from_millis(random.random_range(0..900)));
        assert_eq!(lake.sql(&difference), "0");
        running.assert_running();
        assert_never_diverged(&running.log());
        assert!(!running.log().copied_any(), "{}", running.log());
    }
    drop(load);
    lake.sync(&database.url(), &[]);
    assert_mirrors(&lake, &database, &Reader::ALL);
}

#[test]
fn postgres() {
    balances_through_kills(Database::postgres());
}

#[test]
fn mariadb() {
    balances_through_kills(Database::mariadb());
}
