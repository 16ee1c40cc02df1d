//! How a pipeline is monitored: the status page, metrics, probes, `status` and the log.

use serde_json::{Value, json};

use crate::support::{Database, Lake, PASSWORD, Proxy, catalog_url, fetch, render, wait_until};

const MARKUP: &str = "<img src=x onerror=alert(1)>\"b";

#[test]
fn the_page_and_the_metrics_show_a_pipeline_and_keep_names_as_text() {
    let (database, mut lake) = (Database::postgres(), Lake::new());
    let quoted = format!("\"{}\"", MARKUP.replace('"', "\"\""));
    database.execute(&format!(
        "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 1234); CREATE TABLE {quoted} (n INT);"
    ));
    lake.environment.push(("INLET_TOKEN", "sesame".into()));
    let proxy = Proxy::to(database.server.port);
    let source = database.url().replace(&database.server.port.to_string(), &proxy.port.to_string());
    let pipeline = lake.start_sync(&source, &["--listen=0"]);
    let url = catalog_url(&pipeline);
    let get = |path: &str, token: &str| fetch(&format!("{url}/{path}"), token);
    lake.wait_for("SELECT count(*) FROM public.t", "1234");
    database.execute("ALTER TABLE t ADD n INT; INSERT INTO t VALUES (0, 0);");
    let metric = |name: &str, labels: &str| {
        let (text, start) =
            (get("metrics", "sesame").1, format!("inlet_{name}{{pipeline=\"{}\"{labels}}} ", database.name));
        text.lines().find_map(|line| line.strip_prefix(&start)?.parse::<f64>().ok())
    };
    wait_until("the row is counted", || metric("table_rows", ",table=\"public.t\"") == Some(1235.0));
    assert_eq!(
        ["changes_total", "copied_rows_total", "ready"].map(|name| metric(name, "")),
        [1.0, 1234.0, 1.0].map(Some)
    );
    assert_eq!(metric("table_current", &format!(",table=\"public.{}\"", MARKUP.replace('"', "\\\""))), Some(1.0));
    assert_eq!(metric("events_total", ",event=\"copy_started\""), Some(2.0));
    assert!(metric("held_log_bytes", "").is_some() && metric("lag_seconds", "").is_some());
    assert_eq!(
        ["healthz", "readyz", "", "metrics", "status.json"].map(|path| get(path, "wrong").0),
        [200, 200, 200, 401, 401]
    );
    assert!(!get("status.json", "sesame").1.contains(PASSWORD));

    let (page, as_text) = (render(&format!("{url}/#token=sesame")), MARKUP.replace('<', "&lt;").replace('>', "&gt;"));
    for part in
        [&format!(">public.{as_text}</th>"), &format!("{as_text} misses updates"), ">running<", "1,235</td>", "<svg"]
    {
        assert!(page.contains(part), "{part} in {page}");
    }
    assert!(!page.contains("<img"), "{page}");
    let locked = render(&url);
    assert!(locked.contains("needs the token") && !locked.contains("public.t"), "{locked}");

    let status = lake.status();
    let table = &status["tables"][1];
    assert_eq!((&status["state"], &table["size"]["rows"]), (&json!("running"), &json!(1235)));
    assert!(table["schema_changed"].is_string() && status["held_log_bytes"].is_u64(), "{status}");
    proxy.cut();
    wait_until("it says so", || get("readyz", "").0 == 503 && lake.status()["state"] == "retrying");
    assert!(get("healthz", "").0 == 200 && metric("lag_seconds", "").is_some());
    proxy.restore();
    wait_until("it is ready again", || get("readyz", "").0 == 200);
    pipeline.stop();
    let stopped = lake.status();
    assert_eq!((&stopped["state"], &stopped["running"]), (&json!("stopped"), &json!(false)));
    assert!(stopped["held_log_bytes"].is_null() && stopped["held_log_bytes_at_checkpoint"].is_u64(), "{stopped}");
    let text = lake.run(&["status", &lake.warehouse]).assert_success().stdout;
    for part in ["lag         up to ", "log held    unknown; it was ", "state when stopped"] {
        assert!(text.contains(part), "{part} in {text}");
    }
}

#[test]
fn status_says_when_each_table_last_changed_and_takes_filters() {
    let lake = Lake::new();
    for name in ["orders", "order_lines", "users"] {
        lake.write(&format!("in/{name}.jsonl"), "{\"id\": 1}\n");
    }
    let last_changes = || {
        lake.sync("in", &["--primary-key=id"]);
        [1, 2].map(|table| lake.status()["tables"][table]["last_changed"].as_str().unwrap().to_owned())
    };
    let [orders, users] = last_changes();
    lake.append("in/users.jsonl", [json!({"id": 2})]);
    let [later_orders, later_users] = last_changes();
    assert!(later_orders == orders && later_users > users, "{}", lake.status());
    lake.table_command("compact default.users");
    assert_eq!(last_changes(), [later_orders, later_users], "a compaction is no change");

    let status = |flags: &[&str]| lake.run(&[&["status", &lake.warehouse], flags].concat());
    let names = |flags: &[&str]| {
        let json: Value =
            serde_json::from_str(&status(&[flags, &["--json"]].concat()).assert_success().stdout).unwrap();
        Vec::from_iter(json["pipelines"][0]["tables"].as_array().unwrap().iter().map(|table| table["name"].clone()))
    };
    assert_eq!(names(&["--tables", "order*"]), ["default.order_lines", "default.orders"]);
    assert_eq!(names(&["--tables", "default.users", "--state", "failed,current"]), ["default.users"]);
    assert!(status(&["--state", "failed"]).assert_success().stdout.contains("No table matches"));
    assert_eq!(status(&["--state", "broken"]).code, Some(2));
}

#[test]
fn a_failure_is_logged_as_json_and_stays_in_the_status_until_the_next_start() {
    let lake = Lake::new();
    lake.write("in.jsonl", "{\"id\": 1}\n{\"no id\": 2}\n");
    let failed = lake.try_sync("in.jsonl", &["--primary-key=id", "--log-format=json"]);
    let lines = Vec::from_iter(failed.stderr.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let (first, last) = (&lines[0], lines.last().unwrap());
    assert_eq!((failed.code, &first["level"], &last["level"]), (Some(1), &json!("INFO"), &json!("ERROR")));
    assert!(
        last["message"].as_str().unwrap().contains("line 2")
            && last["help"].is_string()
            && first["timestamp"].is_string()
    );
    let status = lake.run(&["status", &lake.warehouse]).assert_success().stdout;
    assert!(status.contains("state       stopped: ") && status.contains("line 2"), "{status}");
    lake.sync("in.jsonl", &["--primary-key=id", "--dead-letters"]);
    assert_eq!((&lake.status()["state"], &lake.status()["trouble"]), (&json!("stopped"), &Value::Null));
}

#[test]
fn an_event_has_its_name_and_fields_only_in_the_json_log() {
    let last_line = |format: &str| {
        let lake = Lake::new();
        lake.write("in.jsonl", "{\"id\": 1, \"v\": 1}\n{\"id\": 2, \"v\": \"a\"}\n");
        let stderr = lake.try_sync("in.jsonl", &["--primary-key=id", "--log-format", format]).assert_success().stderr;
        stderr.lines().rfind(|line| line.contains("default.in.v")).unwrap_or_else(|| panic!("{stderr}")).to_owned()
    };
    let json: Value = serde_json::from_str(&last_line("json")).unwrap();
    assert_eq!(
        ["level", "event", "table", "column", "to"].map(|member| json[member].as_str()),
        ["INFO", "column_widened", "default.in", "v", "STRING"].map(Some)
    );
    let text = last_line("text");
    assert_eq!(text.split_once(" INFO ").map(|(_time, message)| message), json["message"].as_str());
}

#[test]
fn bash_completes_commands() {
    let lake = Lake::new();
    let script = lake.run(&["completions", "bash"]).assert_success().stdout;
    let complete = "COMP_WORDS=(inlet ve); COMP_CWORD=1; _inlet inlet ve inlet; echo ${COMPREPLY[@]}";
    let answer = crate::support::output_of(&mut std::process::Command::new("bash"), &format!("{script}\n{complete}"));
    assert_eq!(answer, "verify\n");
}
