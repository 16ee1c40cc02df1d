# Keeps a running total for each customer. See docs/recipes/totals.md.
source:
  type: file
  path: pipelines/totals.jsonl
  format: debezium-json
  primary-key: customer

sink:
  type: paimon
  catalog.properties.warehouse: lake
  table.properties.merge-engine: aggregation
  table.properties.fields.amount.aggregate-function: sum
  table.properties.inlet.type.amount: DECIMAL(12, 2)
  table.properties.fields.order_id.aggregate-function: count
  table.properties.fields.product.aggregate-function: collect
  table.properties.changelog-producer: lookup

pipeline:
  name: totals
  mode: mirror
  once: true
