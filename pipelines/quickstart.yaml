# Replays a small change log into a lake. From the project's root: cargo run -- run pipelines/quickstart.yaml
source:
  type: file
  path: pipelines/quickstart.jsonl
  format: debezium-json
  primary-key: id

sink:
  type: paimon
  catalog.properties.warehouse: lake

pipeline:
  name: quickstart
  mode: mirror
  once: true
