//! Exactly once: money moves between tables while inlet is killed again and again.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::support::{Database, Lake, Reader, assert_filtered_equal, assert_mirrors, seed, wait_until};

const ACCOUNTS: u32 = 30_000;
const KILLS: u32 = 25;
const KILLS_DURING_COPY: u32 = 5;
/// Text keys that the servers order differently from bytes.
const REGIONS: [&str; 4] = ["east", "North", "a_rather_long_region_name", "Été"];

#[test]
fn postgres() {
    survives_kills(Database::postgres());
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn mysql_by_file_and_offset() {
    survives_kills(Database::mysql());
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn mysql_by_gtid() {
    survives_kills(Database::mysql_with_gtids());
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn more_seeds() {
    [Database::postgres(), Database::mysql(), Database::mysql_with_gtids(), Database::mariadb()]
        .into_iter()
        .for_each(survives_kills);
}

struct Bank<'a> {
    database: &'a Database,
    random: StdRng,
    /// The current id of each account.
    accounts: Vec<u32>,
    transfers: u32,
}

impl<'a> Bank<'a> {
    fn open(database: &'a Database, seed: u64) -> Self {
        let accounts = Vec::from_iter((1..=ACCOUNTS).map(|id| format!("({id}, 100, 'owner {id}')"))).join(",");
        let vaults = REGIONS.iter().flat_map(|region| (0..500).map(move |number| format!("('{region}', {number}, 0)")));
        database.execute(&format!(
            "CREATE TABLE accounts (id BIGINT PRIMARY KEY, balance DECIMAL(12,2), owner TEXT);
             CREATE TABLE vaults (region VARCHAR(40), number INT, balance DECIMAL(12,2), PRIMARY KEY (region, number));
             CREATE TABLE transfers (id INT PRIMARY KEY, amount DECIMAL(12,2));
             INSERT INTO accounts VALUES {accounts}; INSERT INTO vaults VALUES {};",
            Vec::from_iter(vaults).join(",")
        ));
        Self { database, random: StdRng::seed_from_u64(seed), accounts: (1..=ACCOUNTS).collect(), transfers: 0 }
    }

    fn trade(&mut self, transactions: u32) {
        let sql: String = (0..transactions).map(|_| self.transfer()).collect();
        self.database.execute(&sql);
    }

    fn transfer(&mut self) -> String {
        self.transfers += 1;
        let (account, cents) = (self.random.random_range(0..self.accounts.len()), self.random.random_range(-999..999));
        let (region, number) = (REGIONS[self.random.random_range(0..4)], self.random.random_range(0..500));
        let (id, amount, transfer) = (self.accounts[account], f64::from(cents) / 100.0, self.transfers);
        let ending = match self.random.random_range(0..10) {
            0 => "ROLLBACK".to_owned(),
            1 | 2 => {
                self.accounts[account] = ACCOUNTS + transfer;
                format!("UPDATE accounts SET id = {} WHERE id = {id}; COMMIT", ACCOUNTS + transfer)
            }
            3 => "INSERT INTO transfers VALUES (-1, 5); DELETE FROM transfers WHERE id = -1; COMMIT".to_owned(),
            _ => "COMMIT".to_owned(),
        };
        format!(
            "BEGIN; UPDATE accounts SET balance = balance - ({amount}) WHERE id = {id};
             UPDATE vaults SET balance = balance + ({amount}) WHERE region = '{region}' AND number = {number};
             INSERT INTO transfers VALUES ({transfer}, {amount}); {ending};\n"
        )
    }
}

/// Queries the lake until `done` is set, and counts the reads. After the first successful read, every read must
/// succeed, and the totals must balance in each.
fn audit(lake: &Lake, database: &str, done: &AtomicBool, reads: &AtomicU32) {
    let sum = |column, table| format!("(SELECT coalesce(sum({column}), 0) FROM {database}.{table})");
    let (accounts, vaults, transfers) =
        (sum("balance", "accounts"), sum("balance", "vaults"), sum("amount", "transfers"));
    let query =
        format!("SELECT {accounts} + {vaults} AS a, {vaults} - {transfers} AS b, count(*) FROM {database}.accounts");
    while !done.load(Relaxed) {
        let read = lake.try_sql(&query, "csv");
        if read.code == Some(1) && reads.load(Relaxed) == 0 {
            continue;
        }
        assert_eq!(
            read.assert_success().stdout.lines().nth(1).unwrap(),
            format!("{}.00,0.00,{ACCOUNTS}", ACCOUNTS * 100)
        );
        reads.fetch_add(1, Relaxed);
    }
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn survives_kills(database: Database) {
    let (seed, mut lake) = (seed(), Lake::new());
    let mut bank = Bank::open(&database, seed);
    let file = lake.pipeline_file(&database, &["scan.incremental.snapshot.chunk.size: 100"]);
    let run = ["run", file, "--checkpoint-interval", "100ms", "--set", "bucket=3"];
    let (done, reads) = (AtomicBool::new(false), AtomicU32::new(0));
    let copied = || lake.status()["tables"][0]["copied_rows"].as_u64();

    thread::scope(|scope| {
        let _ends_the_others = SetOnDrop(&done);
        scope.spawn(|| {
            while !done.load(Relaxed) {
                bank.trade(20);
            }
        });
        let auditor = scope.spawn(|| audit(&lake, database.lake_name(), &done, &reads));
        let (mut random, mut kills_during_copy) = (StdRng::seed_from_u64(seed), 0);
        for kill in 0..KILLS {
            let before = copied();
            let mut running = lake.start(&run);
            if kill < KILLS_DURING_COPY {
                wait_until("the copy advances", || copied() > before.or(Some(0)) || reads.load(Relaxed) > 0);
                thread::sleep(Duration::from_millis(random.random_range(0..50)));
            } else {
                if kill == KILLS_DURING_COPY + 2 {
                    wait_until("the copy ends", || reads.load(Relaxed) > 0 || auditor.is_finished());
                }
                thread::sleep(Duration::from_millis(random.random_range(0..1500)));
            }
            running.assert_running();
            let log = running.log();
            assert!(kill == 0 || !log.began_any_copy(), "a copy started over: {log}");
            drop(running);
            kills_during_copy += u32::from(copied().is_some());
        }
        assert!(kills_during_copy >= 2, "only {kills_during_copy} kills fell into the copy");
        println!("{kills_during_copy} of {KILLS} kills fell into the copy; {} reads balanced", reads.load(Relaxed));
    });
    assert!(reads.into_inner() > 5);

    // Without compaction, each bucket gets several overlapping sorted runs that contain deletes.
    for _ in 0..2 {
        bank.trade(100);
        lake.sync(&database.url(), &["--set", "write-only=true"]);
    }
    assert!(levels(&lake, &database).contains(&0));
    assert_readers_agree(&lake, &bank);

    lake.sync(&database.url(), &["--set", "num-sorted-run.compaction-trigger=2"]);
    assert!(!levels(&lake, &database).contains(&0));
    assert_readers_agree(&lake, &bank);
}

fn levels(lake: &Lake, database: &Database) -> Vec<u32> {
    let table = format!("{}.accounts", database.lake_name());
    let description = lake.run(&["table", "describe", &lake.warehouse, &table]).assert_success().stdout;
    let lines = description.lines().skip_while(|line| !line.starts_with("level"));
    lines.filter_map(|line| line.split(' ').next()?.parse().ok()).collect()
}

fn assert_readers_agree(lake: &Lake, bank: &Bank) {
    assert_mirrors(lake, bank.database, &Reader::ALL);
    // Filter both on current keys, and on old keys of accounts whose key has changed.
    let moved = bank.accounts.iter().zip(1..).filter(|(now, first)| *now != first).take(6);
    let ids: Vec<String> =
        moved.flat_map(|(now, first)| [*now, first]).chain([1, ACCOUNTS]).map(|id| id.to_string()).collect();
    let by_region = REGIONS.map(|region| ["vaults", "region", region]);
    let filters: Vec<[&str; 3]> = ids.iter().map(|id| ["accounts", "id", id]).chain(by_region).collect();
    assert_filtered_equal(lake, bank.database, &Reader::ALL, &filters);
}
