# A table from which one person is to be erased. See docs/recipes/members.md.
source:
  type: file
  path: pipelines/members.jsonl
  format: debezium-json
  primary-key: id

sink:
  type: paimon
  catalog.properties.warehouse: lake
  # Uncompressed, so that grep can show what the files hold.
  table.properties.file.compression: none
  table.properties.changelog-producer: lookup

pipeline:
  name: members
  mode: mirror
  once: true
