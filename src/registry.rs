//! The sources and sinks that this binary has.

use std::sync::LazyLock;

use crate::connector::Registry;

pub static REGISTRY: LazyLock<Registry> = LazyLock::new(Registry::collect);

#[cfg(test)]
mod tests {
    use tokio_util::sync::CancellationToken;

    use super::*;
    use crate::changelog::TableId;
    use crate::environment::Environment;
    use crate::error::Result;
    use crate::pipeline::{self, Definition, Progress};
    use crate::settings::{Block, parse_yaml, reference_page};
    use crate::storage::Folder;
    use crate::table::{TableFolder, Version};

    fn definition(yaml: &str) -> Result<Definition> {
        Definition::parse(parse_yaml("p.yaml", yaml, &REGISTRY.key_catalog(), &|_| None)?, "state", &REGISTRY)
    }

    async fn run_once(yaml: &str, warehouse: &Folder) {
        let definition = definition(&format!("{yaml}\npipeline: {{once: true}}")).unwrap();
        let (env, progress, stop) = (Environment::system(), Progress::default(), CancellationToken::new());
        Box::pin(pipeline::run(&definition, warehouse, &env, &progress, &stop)).await.unwrap();
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn the_toys_run_from_a_pipeline_file_and_resume_from_its_checkpoint() {
        let warehouse = Folder::in_memory();
        let rest = "route: [{source-table: toy.numbers, sink-table: routed.numbers}]\nsink: {type: toy}";
        for (source, expected) in [("{type: toy}", 3), ("{type: toy, up-to: 10}", 10), ("{type: toy, up-to: 10}", 10)] {
            run_once(&format!("source: {source}\n{rest}"), &warehouse).await;
            let counts: serde_json::Value = warehouse.read_json("counts.json").await.unwrap().unwrap();
            assert_eq!(counts, serde_json::json!({"routed.numbers": expected}));
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn the_toy_source_fills_a_lake() {
        let warehouse = Folder::in_memory();
        run_once("source: {type: toy, up-to: 7}\nsink: {type: paimon, catalog.properties.warehouse: x}", &warehouse)
            .await;
        let table =
            TableFolder::open(&warehouse, &TableId::new("toy", "numbers"), &Environment::system()).await.unwrap();
        assert_eq!(Version::latest(&table).await.unwrap().tree.files().map(|file| file.rows).sum::<i64>(), 7);
    }

    #[test]
    fn a_registered_connector_has_its_keys_checked_and_listed() {
        let error = definition("source: {type: toy, upto: 1}\nsink: {type: toy}").err().unwrap();
        assert_eq!(error.remedy(), Some("did you mean `up-to`?"));
        assert!(reference_page(&REGISTRY.key_catalog()).contains("## `sink`: toy\n"));
    }

    /// Building each source also checks that every default in its `keys.txt` can be parsed.
    #[test]
    fn every_source_is_built_from_the_example_of_its_url() {
        for source in &REGISTRY.sources {
            let (block, _) = REGISTRY.parse_source_url(source.url.example).unwrap();
            let mut sink = Block::new("sink");
            sink.set("type", "values");
            let built = Definition::parse(vec![block, sink], "state", &REGISTRY).unwrap().source;
            assert_eq!(built.kind(), source.kind);
            assert_eq!(built.inspector().is_some(), source.can_copy_again, "{}", source.kind);
        }
    }
}
