//! The files in `tests/flink/files`, which have the shapes that users of Flink CDC write. Each runs as it is.

use serde_json::{Value, json};

use crate::outside_catalogs::subject::{GLUE, METASTORE, REST, as_csv};
use crate::support::{
    CatalogClient, CatalogServer, Database, Event, Lake, Log, PASSWORD, Reader, Recorder, TestStore, ViewReader,
    assert_no_secrets, assert_rows, free_port, project_path, start_minio,
};

/// The rows of `orders` at the end of [`FlinkFile::copy_and_follow`].
const ROWS: &str = "1,pot 3,t_a 4,42";

struct FlinkFile {
    path: String,
    database: Database,
    /// Reads the warehouse, with the environment that its store needs.
    lake: Lake,
    /// Runs the file. Its environment has only wrong settings for stores, which the file must override.
    runner: Lake,
}

impl FlinkFile {
    fn new(name: &str, lake: Lake, variables: &[(&'static str, &str)]) -> Self {
        let (database, mut runner) = (Database::mysql(), Lake::new());
        database.execute(
            "CREATE TABLE orders (id INT PRIMARY KEY, item VARCHAR(9));
             INSERT INTO orders VALUES (1, 'tea'), (2, 'mug'), (3, 't_a');",
        );
        let (port, closed) = (database.server.port.to_string(), format!("http://127.0.0.1:{}", free_port()));
        let wrong_endpoints =
            ["AWS_ENDPOINT_URL", "OSS_ENDPOINT", "AZURE_STORAGE_ENDPOINT"].map(|name| (name, &*closed));
        let wrong_keys = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AZURE_STORAGE_TOKEN"];
        let common = [
            ("MYSQL_TCP_PORT", &*port),
            ("MYSQL_PWD", PASSWORD),
            ("DATABASE", &database.name),
            ("WAREHOUSE", &lake.warehouse),
            ("SECRET", PASSWORD),
        ];
        let all = [&wrong_endpoints[..], &wrong_keys.map(|name| (name, "wrong")), &common, variables].concat();
        runner.environment.extend(all.into_iter().map(|(name, value)| (name, value.to_owned())));
        let path = project_path(&format!("tests/flink/files/{name}.yaml")).display().to_string();
        Self { path, database, lake, runner }
    }

    /// The endpoint is the first variable of the lake's environment.
    fn in_store(name: &str, lake: Lake, variables: &[(&'static str, &str)]) -> Self {
        let endpoint = lake.environment[0].1.clone();
        Self::new(name, lake, &[&[("ENDPOINT", &*endpoint)], variables].concat())
    }

    /// Returns the log of the second run. Every run fails the test if it prints [`PASSWORD`].
    fn copy_and_follow(&self) -> Log {
        self.runner.run_for_log(&["run", &self.path, "--once"]);
        self.database.execute(
            "UPDATE orders SET item = 'pot' WHERE id = 1; DELETE FROM orders WHERE id = 2;
             INSERT INTO orders VALUES (4, '42');",
        );
        self.runner.run_for_log(&["run", &self.path, "--once"])
    }

    fn table(&self) -> String {
        format!("{}.orders", self.database.name)
    }

    fn rows(&self) -> String {
        self.lake.sql(&format!("SELECT * FROM {} ORDER BY id", self.table())).replace('\n', " ")
    }

    fn assert_read_by(&self, readers: &[Reader]) {
        assert_rows(
            &self.lake,
            &self.table(),
            readers,
            &[json!(["1", "pot"]), json!(["3", "t_a"]), json!(["4", "42"])],
        );
    }

    fn stored_options(&self) -> Value {
        self.lake.metadata(&self.table(), "schema").pop().unwrap()["options"].take()
    }

    fn ask(&self, catalog: &CatalogServer, action: &str) -> Value {
        catalog.ask(&json!({"do": action, "database": self.database.name, "table": "orders"}))
    }

    /// The compression of each data file's first column.
    fn codecs(&self) -> Vec<String> {
        let names = self.lake.file_names(&self.table(), "bucket-0");
        let codec = |name: &String| {
            let file = std::fs::File::open(self.lake.table_folder(&self.table()).join("bucket-0").join(name)).unwrap();
            let footer = parquet::file::metadata::ParquetMetaDataReader::new().parse_and_finish(&file).unwrap();
            footer.row_group(0).column(0).compression().to_string().split('(').next().unwrap().to_owned()
        };
        let mut codecs = Vec::from_iter(names.iter().map(codec));
        codecs.dedup();
        codecs
    }
}

/// The keys that have a notice, each as often as it has one. Those of the source are left out.
fn ignored_keys(log: &Log) -> Vec<&str> {
    let keys = log.events().filter_map(|event| match event {
        Event::SettingIgnored { key, .. } if key != "server-time-zone" => Some(key.as_str()),
        _ => None,
    });
    let mut keys = Vec::from_iter(keys);
    keys.sort_unstable();
    keys
}

fn on_s3(environment: Vec<(&'static str, String)>) -> Lake {
    Lake { warehouse: "s3://lake/flink".into(), environment, ..Lake::new() }
}

#[test]
fn paimon_on_s3() {
    let (_minio, environment) = start_minio();
    let mut file = FlinkFile::in_store("paimon-s3", on_s3(environment), &[]);
    assert_eq!(ignored_keys(&file.copy_and_follow()), ["catalog.properties.s3.connection.maximum"]);
    assert_eq!(file.rows(), ROWS);
    for command in ["check", "verify"] {
        file.runner.run(&[command, &file.path]).assert_success();
    }
    assert_no_secrets(file.lake.download().warehouse, &[PASSWORD]);

    file.runner.environment.push(("SECRET", format!("{PASSWORD}-wrong")));
    file.runner.run(&["run", &file.path, "--once"]).assert_failure(1, "s3://lake/flink", "in the pipeline file");
}

#[test]
fn paimon_on_oss() {
    let store = TestStore::oss(&[]);
    let file = FlinkFile::in_store("paimon-oss", store.lake(), &[]);
    assert!(ignored_keys(&file.copy_and_follow()).is_empty());
    assert_eq!(file.rows(), ROWS);
    assert_no_secrets(store.download().warehouse, &[PASSWORD]);
}

#[test]
fn paimon_on_azure() {
    let store = TestStore::azure();
    let key = store.lake().environment[1].1.clone();
    let file = FlinkFile::in_store("paimon-azure", store.lake(), &[("SECRET", &key)]);
    assert!(!file.copy_and_follow().mentions(&key));
    assert_eq!(file.rows(), ROWS);
    assert_no_secrets(store.download().warehouse, &[&key]);
}

#[test]
fn paimon_with_a_hive_metastore() {
    let file = FlinkFile::new("paimon-hive", Lake::new(), &[("CATALOG", &METASTORE.url())]);
    file.copy_and_follow();
    let options = json!({"metastore": "hive", "uri": METASTORE.url(), "warehouse": METASTORE.folder()});
    let request = json!({"do": "read", "database": file.database.name, "table": "orders"});
    assert_eq!(as_csv(&CatalogClient::JavaWithHive.ask(&options, &request)), ROWS);
}

#[test]
fn iceberg_with_a_hive_metastore() {
    let file = FlinkFile::new("iceberg-hive", Lake::new(), &[("CATALOG", &METASTORE.url())]);
    file.copy_and_follow();
    assert_eq!(as_csv(&file.ask(&METASTORE, "read iceberg")), ROWS);
}

#[test]
fn iceberg_with_a_rest_catalog() {
    let recorder = Recorder::in_front_of(REST.port);
    let mut file = FlinkFile::new("iceberg-rest", Lake::new(), &[("CATALOG", &REST.url_through(recorder.port))]);
    file.copy_and_follow();
    assert_eq!(as_csv(&file.ask(&REST, "read iceberg")), ROWS);
    assert!(recorder.has_seen(&format!("Bearer {PASSWORD}")));
    assert_no_secrets(&file.lake.warehouse, &[PASSWORD]);

    // A warehouse that is only a name must not become a local folder.
    file.runner.environment.push(("WAREHOUSE", "sales".into()));
    file.runner.run(&["run", &file.path, "--once"]).assert_failure(2, "is not a location", "add `location: ");
    let text = std::fs::read_to_string(&file.path).unwrap();
    file.runner.write("located.yaml", &text.replace("sink:\n", "sink:\n  location: other\n"));
    file.runner.run(&["run", "located.yaml", "--dry-run"]).assert_success();
}

#[test]
fn iceberg_with_glue() {
    let glue = format!("http://127.0.0.1:{}", GLUE.port);
    let (_minio, environment) = start_minio();
    let file = FlinkFile::in_store("iceberg-glue", on_s3(environment), &[("CATALOG", &glue)]);
    file.copy_and_follow();
    assert_eq!(file.rows(), ROWS);
    let entry = file.ask(&GLUE, "entry");
    assert!(entry["parameters"]["metadata_location"].as_str().unwrap().starts_with("s3://lake/flink/"), "{entry}");
    assert!(!entry.to_string().contains(PASSWORD));

    // The tests' Glue client reads only local files.
    let file = FlinkFile::new("iceberg-glue", Lake::new(), &[("CATALOG", &glue), ("ENDPOINT", &glue)]);
    assert!(ignored_keys(&file.copy_and_follow()).contains(&"catalog.properties.s3.endpoint"));
    assert_eq!(as_csv(&file.ask(&GLUE, "read iceberg")), ROWS);
}

#[test]
fn flinks_configuration_gives_the_zone_and_the_store() {
    let (_minio, environment) = start_minio();
    let mut file = FlinkFile::in_store("flink-conf", on_s3(environment), &[("INTERVAL", "200")]);
    assert_eq!(
        ignored_keys(&file.copy_and_follow()),
        ["flink-conf.execution.checkpointing.mode", "flink-conf.taskmanager.memory.process.size"]
    );
    assert_eq!(file.rows(), "1,pot,9 3,t_a,9 4,42,9");

    file.runner.environment.push(("INTERVAL", "soon".into()));
    file.runner.run(&["run", &file.path]).assert_failure(2, "`flink-conf.execution.checkpointing.interval`", "correct");
}

#[test]
fn paimons_tuning_gets_one_notice_for_each_option() {
    let file = FlinkFile::new("paimon-tuning", Lake::new(), &[]);
    let ignored = ["metadata.stats-mode", "row-tracking.enabled", "sink.parallelism", "snapshot.expire.execution-mode"];
    let (log, options) = (file.copy_and_follow(), file.stored_options());
    assert_eq!(ignored_keys(&log), [&ignored[..], &["source.split.target-size", "write-buffer-size"]].concat());
    assert!(ignored.iter().all(|key| options.get(key).is_none()), "{options}");
    assert_eq!([&options["source.split.target-size"], &options["snapshot.num-retained.min"]], ["67108864 bytes", "7"]);
    assert_eq!(file.codecs(), ["LZ4_RAW"]);
    file.assert_read_by(&Reader::ALL);
}

#[test]
fn orc_is_written_as_parquet() {
    let file = FlinkFile::new("paimon-orc", Lake::new(), &[]);
    assert_eq!(ignored_keys(&file.copy_and_follow()), ["file.compression", "file.format", "orc.stripe.size"]);
    assert_eq!(file.stored_options()["file.format"], "parquet");
    assert_eq!(file.codecs(), ["GZIP"]);
    file.assert_read_by(&[Reader::Inlet, Reader::Java]);
}

#[test]
fn paimons_iceberg_metadata_is_the_view() {
    let file = FlinkFile::new("paimon-iceberg-metadata", Lake::new(), &[]);
    file.copy_and_follow();
    assert!(file.stored_options().get("metadata.iceberg.storage").is_none());
    file.assert_read_by(&[Reader::Java, Reader::View(ViewReader::PyIceberg)]);
}

#[test]
fn icebergs_properties_become_options_or_get_a_notice() {
    let file = FlinkFile::new("iceberg-tuning", Lake::new(), &[]);
    let transform = format!("partition.key: {}:bucket[4](id)", file.table());
    let metadata = ["delete-after-commit.enabled", "metrics.default", "previous-versions-max"];
    let expected = [&[transform][..], &metadata.map(|name| format!("write.metadata.{name}"))].concat();
    assert_eq!(ignored_keys(&file.copy_and_follow()), expected);
    assert_eq!(file.stored_options()["target-file-size"], "67108864");
    assert_eq!(file.codecs(), ["GZIP"]);
    file.assert_read_by(&[Reader::View(ViewReader::PyIcebergHadoop)]);
}

#[test]
fn the_functions_of_flink_cdc_3_7() {
    let file = FlinkFile::new("functions", Lake::new(), &[]);
    file.copy_and_follow();
    let query =
        format!("SELECT id, number, letters, concat(array_to_string(vowels, ''), '.'), due FROM {}", file.table());
    assert_eq!(
        file.lake.sql(&format!("{query} ORDER BY id")).replace('\n', " "),
        "1,,3,o.,2024-02-29 3,,2,a.,2024-02-29 4,42,0,.,2024-02-29"
    );
}

#[test]
fn what_would_change_a_result_is_refused_by_name_and_no_credential_is_repeated() {
    let lake = Lake::new();
    lake.write("in.jsonl", "{\"id\": 1}\n");
    for (kind, line, cause, remedy) in [
        ("paimon", "table.properties.scan.snapshot-id: 3", "`scan.snapshot-id` is not supported", "hint"),
        ("paimon", "table.properties.sink.paralelism: 2", "`sink.paralelism` is unknown", "`sink.parallelism`?"),
        ("paimon", "table.properties.s3.secret-key: SECRET", "`s3.secret-key` is unknown", "the nearest is"),
        (
            "paimon",
            "table.properties.metadata.iceberg.storage: rest-catalog",
            "`table.properties.metadata.iceberg.rest.uri`",
            "add",
        ),
        ("paimon", "catalog.properties.metastore: jdbc", "`jdbc` is not supported", "correct"),
        ("paimon", "catalog.properties.metastore: hive", "has no address", "catalog.properties.uri"),
        ("paimon", "catalog.properties.jdbc.password: SECRET", "`catalog.properties.jdbc.password`", "remove"),
        ("paimon", "catalog.properties.hive.metastore.sasl.enabled: true", "sasl.enabled` is not", "Kerberos"),
        ("iceberg", "table.properties.write.data.path: /data", "`write.data.path` is not supported", "remove"),
        ("iceberg", "table.properties.format-versoin: 2", "is unknown", "`format-version`?"),
        ("iceberg", "table.properties.format-version: 1", "`format-version`", "correct"),
        ("iceberg", "catalog.properties.uri: https://me:SECRET@127.0.0.1", "must be thrift://", "correct"),
        ("iceberg", "catalog.properties.credential: *SECRET", "in `catalog.properties.credential: …`", "YAML"),
    ] {
        let sink = format!("sink:\n  type: {kind}\n  catalog.properties.warehouse: lake\n  {line}\n");
        lake.write("p.yaml", &format!("source: {{type: file, path: in.jsonl}}\n{}", sink.replace("SECRET", PASSWORD)));
        lake.run(&["run", "p.yaml", "--once"]).assert_failure(2, cause, remedy);
    }
    assert!(!std::path::Path::new(&lake.warehouse).exists());
}
