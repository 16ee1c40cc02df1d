//! The Iceberg REST catalog, request by request. `views.rs` has real clients attach it.

use reqwest::{Client, Method};
use serde_json::{Value, json};

use crate::changes::upsert;
use crate::support::{Lake, PASSWORD, block_on, catalog_url, wait_until};

pub fn ask(method: Method, url: &str, token: &str) -> (u16, Value) {
    block_on(async {
        let request = Client::builder().no_proxy().build().unwrap().request(method, url).bearer_auth(token);
        let response = request.send().await.unwrap();
        (response.status().as_u16(), serde_json::from_slice(&response.bytes().await.unwrap()).unwrap_or_default())
    })
}

#[test]
fn it_answers_reads_with_the_token_and_refuses_the_rest() {
    let mut lake = Lake::new();
    upsert(&lake, &[(1, "a")], &["--views=iceberg"]);
    lake.append("a b+c.jsonl", [json!({"id": 1})]);
    lake.sync("a b+c.jsonl", &["--views=iceberg"]);
    lake.append("hidden.jsonl", [json!({"id": 1})]);
    lake.sync("hidden.jsonl", &["--views=delta"]);
    lake.environment.push(("INLET_TOKEN", PASSWORD.into()));
    let server = lake.start(&["serve", &lake.warehouse, "--listen", ":0"]);
    let url = catalog_url(&server);
    assert!(url.starts_with("http://127.0.0.1:"), "{url}");
    let get = |path: &str| ask(Method::GET, &format!("{url}/v1/{path}"), PASSWORD).1;

    assert_eq!(get("namespaces"), json!({"namespaces": [["default"], ["shop"]]}));
    assert_eq!(get("config")["overrides"], json!({"prefix": "inlet"}));
    assert_eq!(get("inlet/namespaces"), get("namespaces"));
    assert_eq!(get("namespaces?parent=shop"), json!({"namespaces": []}));
    assert_eq!(get("namespaces/default/tables")["identifiers"], json!([{"namespace": ["default"], "name": "a b+c"}]));
    assert_eq!(get("namespaces/default/tables/a%20b%2Bc")["metadata"]["format-version"], 2);
    assert_eq!(get("inlet/namespaces/default/tables/a+b%2Bc")["metadata"]["format-version"], 2);
    let location = format!("file://{}/shop.db/t/metadata/v1.metadata.json", lake.warehouse);
    assert_eq!(get("namespaces/shop/tables/t")["metadata-location"], location);
    for (method, path, token, status, kind) in [
        (Method::HEAD, "namespaces/shop/tables/t", PASSWORD, 204, None),
        (Method::HEAD, "namespaces/nowhere", PASSWORD, 404, None),
        (Method::GET, "namespaces/nowhere/tables", PASSWORD, 404, Some("NoSuchNamespaceException")),
        (Method::GET, "namespaces/default/tables/hidden", PASSWORD, 404, Some("NoSuchTableException")),
        (Method::GET, "namespaces/default/tables/..%2Fshop.db%2Ft", PASSWORD, 404, Some("NoSuchTableException")),
        (Method::GET, "config", "wrong", 401, Some("NotAuthorizedException")),
        (Method::GET, "unknown", "wrong", 401, Some("NotAuthorizedException")),
        (Method::POST, "namespaces/shop/tables", PASSWORD, 403, Some("ForbiddenException")),
        (Method::DELETE, "namespaces/shop/tables/t", PASSWORD, 403, Some("ForbiddenException")),
        (Method::POST, "transactions/commit", PASSWORD, 403, Some("ForbiddenException")),
    ] {
        let (code, body) = ask(method, &format!("{url}/v1/{path}"), token);
        assert_eq!((code, body["error"]["type"].as_str()), (status, kind), "{path}");
    }
    let taken = url.trim_start_matches("http://");
    lake.run(&["serve", &lake.warehouse, "--listen", taken]).assert_failure(1, "cannot listen", "--listen");
    server.stop();
}

#[test]
fn a_pipeline_serves_its_newest_checkpoint() {
    let lake = Lake::new();
    lake.append("in.jsonl", [json!({"id": 1})]);
    let pipeline = lake.start_sync("in.jsonl", &["--views=iceberg", "--listen=0"]);
    let url = format!("{}/v1/namespaces/default/tables/in", catalog_url(&pipeline));
    for rows in ["1", "2"] {
        wait_until("the catalog shows the rows", || {
            let snapshots = ask(Method::GET, &url, "").1["metadata"]["snapshots"].take();
            snapshots
                .as_array()
                .and_then(|all| all.last())
                .is_some_and(|snapshot| snapshot["summary"]["total-records"] == rows)
        });
        lake.append("in.jsonl", [json!({"id": 2})]);
    }
    pipeline.stop();
}
