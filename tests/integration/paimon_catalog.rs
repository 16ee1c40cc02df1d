//! Paimon's REST catalog protocol, with Paimon's own clients and request by request.

use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};

use crate::catalog::ask;
use crate::changes::{event, upsert};
use crate::support::{
    CatalogClient, Database, Lake, PASSWORD, RunningInlet, catalog_url, engine_command, output_of, wait_until,
};

/// `inlet serve`, which wants the password as its token.
struct Served {
    url: String,
    _server: RunningInlet,
}

impl Served {
    fn start(lake: &Lake) -> Self {
        let server = lake.start(&["serve", &lake.warehouse, "--listen=0", "--token", PASSWORD]);
        Self { url: catalog_url(&server), _server: server }
    }

    /// All that a client knows of the lake. pypaimon insists on a `warehouse`, which the server ignores.
    fn options(&self, token: &str) -> Value {
        json!({"metastore": "rest", "uri": self.url, "token.provider": "bear", "token": token, "warehouse": "lake"})
    }

    /// Sends a request about the table `name`, which is written as `database.table`. A list is returned sorted.
    fn ask(&self, client: CatalogClient, name: &str, mut request: Value) -> Value {
        let (database, table) = name.split_once('.').unwrap();
        (request["database"], request["table"]) = (database.into(), table.into());
        let mut answer = client.ask(&self.options(PASSWORD), &request);
        if let Some(items) = answer.as_array_mut() {
            items.sort_by_key(Value::to_string);
        }
        answer
    }

    fn read(&self, client: CatalogClient, name: &str, options: Value) -> Value {
        self.ask(client, name, json!({"do": "read", "options": options}))
    }

    fn request(&self, method: Method, path: &str) -> (u16, Value) {
        ask(method, &format!("{}/v1/inlet/{path}", self.url), PASSWORD)
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        let (status, body) = self.request(Method::GET, path);
        assert_eq!(status, 200, "{path}: {body}");
        body
    }
}

fn sorted_rows(database: &Database, query: &str) -> Value {
    let mut rows = Vec::from_iter(database.execute(query).lines().map(|row| Value::from_iter(row.split('|'))));
    rows.sort_by_key(Value::to_string);
    rows.into()
}

#[test]
fn clients_stay_right_through_kills_schema_changes_and_expiry() {
    let (database, lake) = (Database::postgres(), Lake::new());
    database.execute(
        "CREATE TABLE accounts (id INT PRIMARY KEY, unused TEXT, balance INT);
         INSERT INTO accounts SELECT i, 'x', 100 FROM generate_series(1, 50) i;",
    );
    let (url, name, flags) = (database.url(), "public.accounts", ["--set=num-sorted-run.compaction-trigger=3"]);
    // The server starts before the warehouse exists.
    let served = Served::start(&lake);
    lake.sync(&url, &flags);
    lake.table_command("tag start");
    let at_start = sorted_rows(&database, "TABLE accounts");

    let workload = database.start_workload(|round| {
        let (from, to) = (round % 50 + 1, round * 7 % 50 + 1);
        format!(
            "BEGIN; UPDATE accounts SET balance = balance - 3 WHERE id = {from};
             UPDATE accounts SET balance = balance + 3 WHERE id = {to}; COMMIT; SELECT pg_sleep(0.01);"
        )
    });
    let newest = || served.get("databases/public/tables/accounts/snapshot")["snapshot"]["snapshot"]["id"].as_i64();
    let assert_balanced = |client: CatalogClient| {
        let rows = served.ask(client, name, json!({"do": "read", "columns": ["balance"]}));
        let balances = rows.as_array().unwrap_or_else(|| panic!("{client:?}: {rows}"));
        let total: i64 = balances.iter().map(|row| row[0].as_str().unwrap().parse::<i64>().unwrap()).sum();
        assert_eq!((balances.len(), total), (50, 5000), "{client:?}");
    };
    for round in 0..6 {
        let (before, pipeline) = (newest(), lake.start_sync(&url, &flags));
        wait_until("the pipeline commits", || newest() > before);
        let client = CatalogClient::ALL[round % CatalogClient::ALL.len()];
        assert_balanced(client);
        if round == 3 {
            database.execute("ALTER TABLE accounts DROP unused, ADD note TEXT DEFAULT 'new'");
        }
        std::thread::sleep(Duration::from_millis(40 * round as u64));
        drop(pipeline);
        assert_balanced(client);
    }
    drop(workload);
    lake.sync(&url, &flags);
    lake.table_command("compact");
    lake.table_command("expire --keep=1");

    for client in CatalogClient::ALL {
        assert_eq!(served.read(client, name, json!({})), sorted_rows(&database, "TABLE accounts"), "{client:?}");
        assert_eq!(served.read(client, name, json!({"scan.tag-name": "start"})), at_start, "{client:?}");
    }
    // The server has added these up manifest by manifest, through all of the above.
    let files = lake.sql(r#"SELECT count(*), sum(record_count), sum(file_size_in_bytes) FROM public."accounts$files""#);
    let request = json!({"do": "totals", "database": "public", "table": "accounts"});
    assert_eq!(CatalogClient::Java.ask(&served.options(PASSWORD), &request).to_string(), format!("[{files}]"));
}

#[test]
fn clients_travel_in_time_read_system_tables_and_cannot_write() {
    let lake = Lake::new();
    upsert(&lake, &[(1, "a")], &[]);
    lake.table_command("tag first --retain=1h");
    upsert(&lake, &[(1, "b"), (2, "c")], &[]);
    lake.append("a b+c$d.jsonl", [json!({"day": "mon"}), json!({"day": "tue"})]);
    lake.sync("a b+c$d.jsonl", &["--set=partition=day"]);
    let (served, odd) = (Served::start(&lake), "default.a b+c_x24_d");
    let first_time = lake.metadata("shop.t", "snapshot")[0]["timeMillis"].to_string();
    let (first, newest) = (json!([["1", "a"]]), json!([["1", "b"], ["2", "c"]]));

    for client in CatalogClient::ALL {
        println!("{client:?}");
        let act = |name: &str, action: &str| served.ask(client, name, json!({"do": action}));
        assert_eq!(act("shop.t", "databases"), json!(["default", "shop"]));
        assert_eq!(act(odd, "tables"), json!(["a b+c_x24_d"]));
        assert_eq!(act(odd, "partitions"), json!([{"day": "mon"}, {"day": "tue"}]));
        assert_eq!(act(odd, "read"), json!([["mon"], ["tue"]]));
        for (option, value) in [("snapshot-id", "1"), ("tag-name", "first"), ("timestamp-millis", first_time.as_str())]
        {
            assert_eq!(served.read(client, "shop.t", json!({format!("scan.{option}"): value})), first, "{option}");
        }
        let system = |table: &str, column: &str| served.ask(client, table, json!({"do": "read", "columns": [column]}));
        assert_eq!(system("shop.t$snapshots", "snapshot_id"), json!([["1"], ["2"]]));
        assert_eq!(system("shop.t$tags", "tag_name"), json!([["first"]]));
        assert_eq!(system("shop.t$files", "record_count"), json!([["1"], ["2"]]));

        let error = |answer: Value| answer["error"].as_str().unwrap_or_else(|| panic!("{answer}")).to_owned();
        assert!(error(act("shop.nothing", "read")).contains("TableNotExist"));
        let writes = if client == CatalogClient::Python {
            &["drop"][..]
        } else {
            &["create", "alter", "truncate", "branch", "drop"]
        };
        for action in writes {
            let refusal = error(act("shop.t", action));
            assert!(refusal.contains("this catalog is read-only"), "{action}: {refusal}");
        }
        assert_eq!(act("shop.t", "read"), newest);
        let refusal = error(client.ask(&served.options("wrong"), &json!({"do": "databases"})));
        assert!(refusal.contains("Not authorized"), "{refusal}");
    }
    assert_eq!(served.ask(CatalogClient::Java, "shop.t", json!({"do": "tags"})), json!({"first": 1}));

    // Another writer makes a branch from the tag, through the file system.
    let branch = json!({"do": "branch", "database": "shop", "table": "t"});
    assert_eq!(CatalogClient::Java.ask(&json!({"warehouse": lake.warehouse}), &branch), "done");
    assert_eq!(served.ask(CatalogClient::Java, "shop.t", json!({"do": "branches"})), json!(["side"]));
    assert_eq!(served.read(CatalogClient::Java, "shop.t$branch_side", json!({})), first);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn flink_opens_the_catalog_although_it_may_not_create_its_default_database() {
    let lake = Lake::new();
    upsert(&lake, &[(1, "a")], &[]);
    lake.table_command("tag first");
    upsert(&lake, &[(1, "b")], &[]);
    let served = Served::start(&lake);
    let catalog = format!(
        "CREATE CATALOG lake WITH ('type' = 'paimon', 'metastore' = 'rest', 'uri' = '{}', \
         'token.provider' = 'bear', 'token' = '{PASSWORD}')",
        served.url
    );
    let query = "SELECT t.`value`, tagged.`value` FROM lake.shop.t AS t \
                 JOIN lake.shop.t /*+ OPTIONS('scan.tag-name' = 'first') */ AS tagged ON t.id = tagged.id";
    let mut flink = engine_command("RunFlinkSql", &["flink", "paimon-flink"]);
    assert_eq!(output_of(flink.args(["batch", &catalog, query]), ""), "+I,b,a\n");
}

#[test]
fn it_pages_filters_and_says_what_is_missing() {
    let lake = Lake::new();
    let row = |table: &str| {
        let mut row = event("c", Value::Null, json!({"id": 1}));
        row["source"]["table"] = table.into();
        row
    };
    lake.append("in.jsonl", ["a b", "a+b", "t"].map(row));
    lake.sync("in.jsonl", &["--primary-key=id"]);
    lake.table_command("tag shop.t v+1 --retain=1h");
    lake.append("in.jsonl", [row("t")]);
    lake.sync("in.jsonl", &["--primary-key=id"]);
    std::fs::create_dir(lake.table_folder("shop.b-without-schema")).unwrap();
    let served = Served::start(&lake);
    let get = |path: &str| served.get(path);

    assert_eq!(get("databases/default/tables")["tables"], json!([]));
    assert_eq!(get("databases?databaseNamePattern=s%25")["databases"], json!(["shop"]));
    let page = get("databases/shop/tables?maxResults=2");
    assert_eq!(page["tables"], json!(["a b", "a+b"]));
    let token = page["nextPageToken"].as_str().unwrap().replace('+', "%2B");
    assert_eq!(
        get(&format!("databases/shop/tables?pageToken={token}")),
        json!({"tables": ["t"], "nextPageToken": null})
    );
    assert_eq!(get("tables?tableNamePattern=t")["tables"], json!([{"database": "shop", "object": "t"}]));
    assert_eq!(get("databases/shop/table-details?tableType=table")["tableDetails"][2], get("databases/shop/tables/t"));
    assert_eq!(get("databases/shop/tables?tableType=format-table")["tables"], json!([]));
    for (segment, name) in [("a+b", "a b"), ("a%2Bb", "a+b")] {
        let table = get(&format!("databases/shop/tables/{segment}"));
        assert_eq!(table["path"], format!("file://{}/shop.db/{name}", lake.warehouse));
        assert_eq!(get(&format!("tables/id/{}", table["id"].as_str().unwrap())), table);
    }

    let of_table = |path: &str| get(&format!("databases/shop/tables/t/{path}"));
    for (version, id) in [("EARLIEST", 1), ("LATEST", 2), ("2", 2), ("v+1", 1)] {
        assert_eq!(of_table(&format!("snapshots/{version}"))["snapshot"]["id"], id, "{version}");
    }
    let page = of_table("snapshots?maxResults=1");
    let next = of_table(&format!("snapshots?pageToken={}", page["nextPageToken"].as_str().unwrap()));
    assert_eq!([&page["snapshots"][0]["id"], &next["snapshots"][0]["id"]], [2, 1]);
    assert_eq!(of_table("tags/v%2B1")["tagTimeRetained"], "PT3600S");
    assert_eq!(of_table("tags?tagNamePrefix=w")["tags"], json!([]));
    assert_eq!(of_table("consumers")["consumers"].as_array().unwrap().len(), 1);

    for (method, path, status, resource) in [
        (Method::GET, "databases/nowhere/tables", 404, Some("DATABASE")),
        (Method::GET, "databases/shop/tables/b-without-schema", 404, Some("TABLE")),
        (Method::GET, "databases/default/tables/..%2Fshop.db%2Ft", 404, Some("TABLE")),
        (Method::GET, "databases/shop/tables/t$branch_..%2F..", 404, Some("TABLE")),
        (Method::GET, "tables/id/unknown", 404, Some("TABLE")),
        (Method::GET, "databases/shop/tables/t/snapshots/9", 404, Some("SNAPSHOT")),
        (Method::GET, "databases/shop/tables/t/tags/other", 404, Some("TAG")),
        (Method::GET, "databases/shop/views/v", 404, Some("VIEW")),
        (Method::GET, "databases/shop/functions/f", 404, Some("FUNCTION")),
        (Method::GET, "databases/shop/tables?tableNamePattern=%25t", 400, None),
        (Method::POST, "databases/shop/tables/t/partitions/list-by-names", 501, None),
        (Method::POST, "databases/shop/tables/t/partitions/drop", 403, None),
        (Method::POST, "databases/shop/tables/t/consumers/reset", 403, None),
        (Method::POST, "tables/rename", 403, None),
        (Method::POST, "views/rename", 403, None),
        (Method::DELETE, "databases/shop", 403, None),
    ] {
        let (code, body) = served.request(method, path);
        assert_eq!((code, body["resourceType"].as_str()), (status, resource), "{path}");
        assert_eq!(body["code"], status, "{path}");
    }
}
