# Keeps the state at the end of each of the last 30 days. See docs/recipes/stock.md.
source:
  type: file
  path: pipelines/stock.jsonl
  format: json
  primary-key: product

sink:
  type: paimon
  catalog.properties.warehouse: lake
  table.properties.tag.automatic-creation: process-time
  table.properties.tag.creation-period: daily
  table.properties.tag.num-retained-max: 30

pipeline:
  name: stock
  mode: mirror
  once: true
