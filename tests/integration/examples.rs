//! The files in `pipelines/` that transform and route, run against a database.

use serde_json::json;

use crate::support::{Database, PipelineFixture, Reader, assert_rows, project_path};

fn example(name: &str, sql: &str) -> PipelineFixture {
    let mut fixture = PipelineFixture::new(Database::mysql(), sql);
    let (user, port) = (fixture.database.name.clone(), fixture.database.server.port.to_string());
    let yaml = std::fs::read_to_string(project_path(&format!("pipelines/{name}.yaml"))).unwrap();
    fixture.lake.write("p.yaml", &yaml.replace("shop.", &format!("{user}.")));
    let variables =
        [("MYSQL_HOST", "127.0.0.1"), ("MYSQL_TCP_PORT", &port), ("MYSQL_USER", &user), ("HASH_KEY", "key")];
    fixture.lake.environment.extend(variables.map(|(name, value)| (name, value.to_owned())));
    fixture.execute_and_run("");
    fixture
}

#[test]
fn merged_shards() {
    let fixture = example(
        "merged-shards",
        "CREATE TABLE orders_1 (id INT PRIMARY KEY, n INT); CREATE TABLE orders_2 (id BIGINT PRIMARY KEY, n INT, note TEXT);
         INSERT INTO orders_1 VALUES (1, 10), (2, 20); INSERT INTO orders_2 VALUES (1, 11, 'x');",
    );
    fixture.execute_and_run(
        "DELETE FROM orders_1 WHERE id = 1; CREATE TABLE orders_3 LIKE orders_1; INSERT INTO orders_3 VALUES (1, 12);",
    );
    assert_eq!(fixture.column_types("sales.orders"), "id BIGINT, n INT, shard STRING, note STRING");
    assert_eq!(fixture.rows("sales.orders"), "1,11,orders_2,x 1,12,orders_3, 2,20,orders_1,");
}

#[test]
fn masked_personal_data() {
    let fixture = example(
        "masked",
        "CREATE TABLE customers (id INT PRIMARY KEY, email TEXT, phone TEXT, born DATE, country TEXT, has_consented BOOL);
         INSERT INTO customers VALUES (1, 'a@example.com', '555123', '1990-02-03', 'de', true),
           (2, 'b@example.com', NULL, NULL, 'fr', true), (3, 'c@example.com', '555456', NULL, 'France', true);",
    );
    fixture.execute_and_run(
        "UPDATE customers SET email = 'The quick brown fox jumps over the lazy dog' WHERE id = 1;
         UPDATE customers SET has_consented = false WHERE id = 2; ALTER TABLE customers ADD passport TEXT;",
    );
    // The hash is that of Python's `hmac`.
    assert_eq!(
        fixture.rows("DB.customers"),
        "1,de,7486bd70e6574a2755b8ea4daeb283de65da7e6b055453807d1572d72599cfef,1990,***23"
    );
    let letters = fixture.lake.sql("SELECT check_name, row_json FROM dead_letters.masked_checks");
    assert!(
        letters.starts_with("has a country,") && letters.contains("***56") && !letters.contains("example"),
        "{letters}"
    );
}

#[test]
fn sales_totals() {
    let fixture = example(
        "sales-totals",
        "CREATE TABLE orders (id INT PRIMARY KEY, placed DATETIME, product VARCHAR(9), amount DECIMAL(6, 2), status TEXT);
         INSERT INTO orders VALUES (1, '2026-01-01 10:00', 'tea', 4.50, 'paid'), (2, '2026-01-01 11:00', 'tea', 9, 'paid'),
           (3, '2026-01-01 12:00', 'mug', 7, 'new'), (4, '2026-01-01 13:00', 'tea', 1, 'paid');",
    );
    assert_eq!(fixture.rows("sales.totals"), "2026-01-01,tea,3,14.50");
    fixture.execute_and_run(
        "UPDATE orders SET status = 'paid' WHERE id = 3; UPDATE orders SET product = 'mug' WHERE id = 2;
         UPDATE orders SET amount = 5 WHERE id = 1; DELETE FROM orders WHERE id = 4;",
    );
    let totals = [json!(["2026-01-01", "mug", "2", "16.00"]), json!(["2026-01-01", "tea", "1", "5.00"])];
    assert_rows(&fixture.lake, "sales.totals", &[Reader::Inlet, Reader::Java], &totals);
}

#[test]
fn one_wide_row_from_two_tables() {
    let fixture = example(
        "wide-row",
        "CREATE TABLE orders (id INT PRIMARY KEY, product TEXT, amount INT, version INT);
         CREATE TABLE shipments (id INT PRIMARY KEY, order_id INT, carrier TEXT, version INT);
         INSERT INTO orders VALUES (1, 'tea', 4, 1), (2, 'mug', 7, 1), (3, 'pot', 9, 1);
         INSERT INTO shipments VALUES (71, 1, 'post', 1), (72, 2, 'bike', 1);",
    );
    assert_eq!(fixture.rows("sales.shipped_orders"), "1,tea,4,1,post,1 2,mug,7,1,bike,1 3,pot,9,1,,");
    fixture.execute_and_run(
        "UPDATE orders SET amount = NULL, version = 2 WHERE id = 1; DELETE FROM shipments WHERE id = 72;
         DELETE FROM orders WHERE id = 3;",
    );
    let rows = [json!(["1", "tea", null, "2", "post", "1"]), json!(["2", "mug", "7", "1", null, "1"])];
    assert_rows(&fixture.lake, "sales.shipped_orders", &[Reader::Inlet, Reader::Java], &rows);
}
