//! One test's own database, with a user that has only the privileges that the docs ask for.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread::JoinHandle;

use serde_json::Value;

use super::{Engine, PASSWORD, Server, output_of, run_with_input, wait_until};

const SPATIAL_COLUMNS: &str = "SELECT column_name FROM information_schema.columns
    WHERE data_type REGEXP '^geom|point$|linestring|polygon' AND table_schema = DATABASE() AND table_name =";

/// Lowers the number of SCRAM iterations. In a debug build, the default of 4,096 takes longer than most commands do.
/// Postgres 14 has no such setting.
const FEW_SCRAM_ITERATIONS: &str =
    "SELECT set_config(name, '16', false) FROM pg_settings WHERE name = 'scram_iterations';";

pub struct Database {
    pub server: Arc<Server>,
    /// The name of both the database and its user.
    pub name: String,
}

/// A background workload, which stops when this value is dropped.
pub struct Workload {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Workload {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        assert!(self.thread.take().unwrap().join().is_ok() || std::thread::panicking());
    }
}

impl Database {
    pub fn new(server: Arc<Server>) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        Self::named(server, format!("shop{}", COUNT.fetch_add(1, Ordering::Relaxed)))
    }

    /// Creates an empty database and a user with this one's name on another server.
    pub fn create_on(&self, server: &Arc<Server>) -> Self {
        Self::named(server.clone(), self.name.clone())
    }

    fn named(server: Arc<Server>, name: String) -> Self {
        let sql = match server.engine {
            Engine::Postgres => format!(
                "{FEW_SCRAM_ITERATIONS} CREATE ROLE {name} LOGIN REPLICATION PASSWORD '{PASSWORD}'; CREATE DATABASE {name} OWNER {name};"
            ),
            Engine::MySql | Engine::MariaDb => format!(
                "CREATE DATABASE {name}; CREATE USER {name} IDENTIFIED BY '{PASSWORD}'; GRANT SELECT ON {name}.* TO {name};
                 GRANT SHOW DATABASES, REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {name};"
            ),
        };
        server.execute(&sql);
        Self { server, name }
    }

    pub fn postgres() -> Self {
        Self::new(Server::shared_postgres())
    }

    pub fn mysql() -> Self {
        Self::new(Server::shared_mysql())
    }

    pub fn mysql_with_gtids() -> Self {
        Self::new(Server::shared_mysql_with_gtids())
    }

    pub fn mariadb() -> Self {
        Self::new(Server::shared_mariadb())
    }

    pub fn is_postgres(&self) -> bool {
        self.server.engine == Engine::Postgres
    }

    pub fn url(&self) -> String {
        let scheme = if self.is_postgres() { "postgres" } else { "mysql" };
        format!("{scheme}://{0}:{PASSWORD}@127.0.0.1:{1}/{0}", self.name, self.server.port)
    }

    /// The name that this database has in the lake.
    pub fn lake_name(&self) -> &str {
        if self.is_postgres() { "public" } else { &self.name }
    }

    pub fn lake_table(&self, table: &str) -> String {
        format!("{}.{table}", self.lake_name())
    }

    /// Runs the statements, and skips each one that the server rejects.
    pub fn execute_ignoring_errors(&self, sql: &str) {
        let mut client = self.server.client(Some(&self.name));
        let output = match self.is_postgres() {
            true => run_with_input(&mut client, &format!("SET ROLE {};\n\\set ON_ERROR_STOP 0\n{sql}", self.name)),
            false => run_with_input(client.arg("--force"), sql),
        };
        assert!(output.status.code().is_some_and(|code| code <= 1), "{output:?}");
    }

    /// Runs `round(0)`, `round(1)` and so on over one connection in the background, until the returned value is
    /// dropped.
    pub fn start_workload(&self, round: impl Fn(u32) -> String + Send + 'static) -> Workload {
        let mut client =
            self.server.client(Some(&self.name)).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let thread = std::thread::spawn(move || {
            let mut answers = BufReader::new(client.stdout.take().unwrap()).lines();
            for number in (0..).take_while(|_| !stopped.load(Ordering::Relaxed)) {
                writeln!(client.stdin.as_ref().unwrap(), "{} SELECT 'done';", round(number)).unwrap();
                answers.find(|line| line.as_ref().unwrap() == "done").unwrap().unwrap();
            }
            assert!(client.wait().unwrap().success());
        });
        Workload { stop, thread: Some(thread) }
    }

    /// Runs SQL and returns its output. In Postgres it runs in the role of the test's user, who therefore owns new
    /// tables.
    #[track_caller]
    pub fn execute(&self, sql: &str) -> String {
        self.execute_as_admin(&if self.is_postgres() {
            format!("SET ROLE {};\n{sql}", self.name)
        } else {
            sql.to_owned()
        })
    }

    #[track_caller]
    pub fn execute_as_admin(&self, sql: &str) -> String {
        output_of(&mut self.server.client(Some(&self.name)), sql).trim_end().to_owned()
    }

    /// Changes rows without writing to the binlog or the WAL, so that no pipeline receives the changes.
    #[track_caller]
    pub fn execute_unlogged(&self, sql: &str) {
        if !self.is_postgres() {
            self.execute(&format!("SET sql_log_bin = 0; {sql}"));
            return;
        }
        // The tables are unlogged within this transaction, and the catalog shows no trace of that afterwards.
        let set = |persistence| {
            format!(
                "UPDATE pg_class SET relpersistence = '{persistence}' WHERE relnamespace = 'public'::regnamespace AND relkind = 'r';"
            )
        };
        self.execute_as_admin(&format!(
            "BEGIN; {} SET ROLE {}; {sql} RESET ROLE; {} COMMIT;",
            set('u'),
            self.name,
            set('p')
        ));
    }

    /// Purges all binlog files that MySQL has written so far. This affects every database on the server.
    pub fn purge_log(&self) {
        let files = self.execute("FLUSH BINARY LOGS; SHOW BINARY LOGS");
        let newest = files.lines().last().unwrap().split('\t').next().unwrap();
        wait_until("the log is purged", || {
            self.execute(&format!("PURGE BINARY LOGS TO '{newest}'; SHOW BINARY LOGS")).lines().count() == 1
        });
    }

    pub fn tables(&self) -> Vec<String> {
        let sql = match self.server.engine {
            Engine::Postgres => {
                "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p') AND NOT relispartition"
            }
            Engine::MySql | Engine::MariaDb => {
                "SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE() AND table_type = 'BASE TABLE'"
            }
        };
        let mut tables: Vec<String> = self.execute(sql).lines().map(String::from).collect();
        tables.sort();
        tables
    }

    pub fn columns(&self, table: &str) -> Vec<String> {
        let sql = format!(
            "SELECT column_name FROM information_schema.columns WHERE table_schema = '{}' AND table_name = '{}' ORDER BY ordinal_position",
            self.lake_name(),
            table.replace('\'', "''")
        );
        self.execute(&sql).lines().map(String::from).collect()
    }

    /// The table's rows as the server itself renders them, for columns of the given lake types.
    pub fn rows(&self, table: &str, columns: &[(String, String)]) -> Vec<Value> {
        let quote = if self.is_postgres() { "\"" } else { "`" };
        let quoted = |name: &str| format!("{quote}{}{quote}", name.replace(quote, &quote.repeat(2)));
        let spatial = if self.is_postgres() {
            String::new()
        } else {
            self.execute(&format!("{SPATIAL_COLUMNS} '{}'", table.replace('\'', "''")))
        };
        let render = |(name, kind): &(String, String)| match self.server.engine {
            Engine::Postgres if name == "_unfit" => unfit_column_sql(columns),
            Engine::Postgres => postgres_value(&quoted(name), kind),
            engine if spatial.lines().any(|column| column == name) => spatial_value(&quoted(name), engine),
            engine => mysql_value(&quoted(name), kind, engine),
        };
        let values = Vec::from_iter(columns.iter().map(render)).join(", ");
        let sql = match self.server.engine {
            Engine::Postgres => format!(
                "SET timezone = 'UTC'; SET datestyle = 'ISO'; SET bytea_output = 'hex'; SELECT jsonb_build_array({values})"
            ),
            Engine::MySql | Engine::MariaDb => format!("SET time_zone = '+00:00'; SELECT JSON_ARRAY({values})"),
        };
        self.execute(&format!("{sql} FROM {}", quoted(table)))
            .lines()
            .map(|row| serde_json::from_str(row).unwrap())
            .collect()
    }
}

fn postgres_value(column: &str, kind: &str) -> String {
    if let Some(element) = kind.strip_prefix("ARRAY ") {
        let items = format!(
            "SELECT coalesce(jsonb_agg({} ORDER BY u.n), '[]') FROM generate_subscripts({column}, 1) u (n)",
            postgres_value(&format!("{column}[u.n]"), element)
        );
        return format!("CASE WHEN {column} IS NOT NULL THEN ({items}) END");
    }
    let finite = format!(
        "CASE {column} WHEN 'infinity' THEN '9999-12-31 23:59:59.999999' WHEN '-infinity' THEN '0001-01-01' ELSE {column} END"
    );
    match kind.split(['(', ' ']).next().unwrap() {
        "BOOLEAN" => format!("{column}::text"),
        "BYTES" => format!("encode({column}, 'hex')"),
        "DECIMAL" => format!("{}::text", nearest_decimal(column, kind)),
        "DATE" => format!("({finite} - '1970-01-01'::date)::text"),
        "TIMESTAMP" => format!("trunc(extract(epoch FROM {finite}) * 1000000)::text"),
        _ => format!("CASE WHEN num_nulls({column}) = 0 THEN format('%s', {column}) END"),
    }
}

fn nearest_decimal(column: &str, kind: &str) -> String {
    let (precision, scale) = kind.trim_start_matches("DECIMAL(").trim_end_matches(')').split_once(", ").unwrap();
    let largest = format!("((1e{precision} - 1) * 1e-{scale})");
    format!("(CASE WHEN {column} <> 'NaN' THEN greatest(least({column}, {largest}), -{largest}) END)::{kind}")
}

/// Returns SQL for the expected value of `_unfit` in a Postgres table, assuming that only decimals can be out of range.
fn unfit_column_sql(columns: &[(String, String)]) -> String {
    let decimals = BTreeSet::from_iter(columns.iter().filter(|(_, kind)| kind.starts_with("DECIMAL")));
    let members = Vec::from_iter(decimals.into_iter().map(|(name, kind)| {
        let nearest = nearest_decimal(name, kind);
        format!(r#"CASE WHEN {name} IS DISTINCT FROM {nearest} THEN format('"{name}":"%s"', {name}) END"#)
    }));
    format!("nullif('{{' || concat_ws(',', {}) || '}}', '{{}}')", members.join(", "))
}

fn spatial_value(column: &str, engine: Engine) -> String {
    let options = if engine == Engine::MySql { ", 'axis-order=long-lat'" } else { "" };
    format!(
        "CONCAT(IF(ST_SRID({column}) = 0, '', CONCAT('SRID=', ST_SRID({column}), ';')), ST_AsText({column}{options}))"
    )
}

fn mysql_value(column: &str, kind: &str, engine: Engine) -> String {
    let value = match kind.split(['(', ' ']).next().unwrap() {
        "BOOLEAN" => format!("ELT(1 + ({column} <> 0), 'false', 'true')"),
        "BYTES" => format!("LOWER(HEX(CAST({column} AS BINARY)))"),
        // A cast to text would round.
        "FLOAT" | "DOUBLE" if engine == Engine::MySql => format!("CAST({column} * 1e0 AS JSON)"),
        "FLOAT" | "DOUBLE" => format!("CONCAT({column} * 1e0)"),
        "DATE" => format!("TIMESTAMPDIFF(DAY, '1970-01-01', {column})"),
        "TIMESTAMP" => format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {column})"),
        "STRING" => column.to_owned(),
        "DECIMAL" => format!("CAST({column} AS {kind})"),
        _ => format!("{column} + 0"),
    };
    // Without `SUBSTRING`, MariaDB would embed a JSON column in the row's array as JSON rather than as a string.
    format!("SUBSTRING(CAST({value} AS CHAR CHARACTER SET utf8mb4), 1)")
}
