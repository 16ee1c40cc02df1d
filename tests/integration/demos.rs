//! The demos: the compose file as Compose reads it, and `scripts/demo` on real servers.

use std::process::Command;

use serde_json::Value;

use crate::support::{Outcome, output_of, project_path, tool_path};

/// The row counts after 20 rounds of traffic, starting from 200 customers and 2,000 orders. One order is cancelled.
const SHOP: [(&str, u32); 3] = [("customers", 202), ("orders", 2019), ("products", 20)];

fn compose_services(flags: &[&str]) -> Value {
    let mut compose = Command::new(tool_path("compose/bin/docker-compose"));
    compose.env_remove("COMPOSE_PROFILES").args(["--file", "docker-compose.yml"]).args(flags);
    let config: Value = serde_json::from_str(&output_of(compose.args(["config", "--format", "json"]), "")).unwrap();
    config["services"].clone()
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map(Vec::as_slice).unwrap_or_default()
}

#[test]
fn each_compose_profile_has_its_own_services() {
    assert_eq!(compose_services(&[]), compose_services(&["--profile", "postgres"]));
    for (profile, pipeline, expected) in [
        ("postgres", "postgres", "postgres postgres-inlet postgres-traffic s3"),
        ("mysql", "mysql", "mysql mysql-inlet mysql-traffic s3"),
        ("mongodb", "mongodb", "mongodb mongodb-inlet mongodb-seed mongodb-traffic s3"),
        ("kafka", "kafka", "kafka kafka-inlet kafka-seed kafka-traffic s3"),
        ("redpanda", "kafka", "redpanda redpanda-inlet redpanda-seed redpanda-traffic s3"),
        ("pulsar", "pulsar", "pulsar pulsar-inlet pulsar-seed pulsar-traffic s3"),
    ] {
        let services = compose_services(&["--profile", profile]);
        let mut names = Vec::from_iter(services.as_object().unwrap().keys().cloned());
        names.sort();
        assert_eq!(names.join(" "), expected);

        for service in services.as_object().unwrap().values() {
            let is_pinned = |image: &str| image.split_once(':').is_some_and(|(_, tag)| tag.contains('.'));
            assert!(service["image"].as_str().is_none_or(is_pinned), "{service}");
            assert!(items(&service["ports"]).iter().all(|port| port["host_ip"] == "127.0.0.1"), "{service}");
            for volume in items(&service["volumes"]) {
                assert!(project_path(volume["source"].as_str().unwrap()).exists(), "{volume}");
            }
        }
        let inlet = &services[format!("{profile}-inlet")];
        for service in [&services[profile], &services["s3"], inlet] {
            assert!(service["healthcheck"]["test"].is_array(), "{service}");
        }

        assert_eq!(inlet["command"][0], format!("/pipelines/{pipeline}.yaml"));
        let file = std::fs::read_to_string(project_path(&format!("pipelines/{pipeline}.yaml"))).unwrap();
        assert!(inlet["environment"]["INLET_TOKEN"].is_string(), "{inlet}");
        let is_for_the_file = |name: &&String| !name.starts_with("AWS_") && *name != "INLET_TOKEN";
        for variable in inlet["environment"].as_object().unwrap().keys().filter(is_for_the_file) {
            assert!(file.contains(&format!("${{{variable}")), "{pipeline}.yaml does not use {variable}");
        }
    }
}

/// The script compares every value in the lake with what it reads back from the server, before and after the traffic.
#[track_caller]
fn assert_demo_ends_equal(name: &str, database: &str, tables: &[(&str, u32)]) {
    let mut demo = Command::new(project_path("scripts/demo"));
    demo.args([name, "--rounds", "20"]).env("INLET", env!("CARGO_BIN_EXE_inlet"));
    let lines = tables.iter().map(|(table, rows)| format!("{database}.{table}: {rows} rows, equal to the source\n"));
    assert_eq!(Outcome::from_command(&mut demo, "").assert_success().stdout, String::from_iter(lines));
}

#[test]
fn the_postgres_demo_ends_equal() {
    assert_demo_ends_equal("postgres", "public", &SHOP);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn the_mysql_demo_ends_equal() {
    assert_demo_ends_equal("mysql", "shop", &SHOP);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn the_mongodb_demo_ends_equal() {
    assert_demo_ends_equal("mongodb", "shop", &SHOP);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn the_kafka_demo_which_stands_in_for_redpandas_ends_equal() {
    assert_demo_ends_equal("kafka", "shop", &SHOP);
}

#[test]
#[ignore = "slow tier: scripts/test --slow"]
fn the_pulsar_demo_ends_equal() {
    assert_demo_ends_equal("pulsar", "default", &[("clicks", 600)]);
}
