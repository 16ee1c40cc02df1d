# A table as a queue, which keeps each user's events in order. See docs/recipes/clicks.md.
source:
  type: file
  path: pipelines/clicks.jsonl
  format: json

sink:
  type: paimon
  catalog.properties.warehouse: lake
  table.properties.bucket: 4
  table.properties.bucket-key: user_id
  table.properties.snapshot.time-retained: 1d
  table.properties.consumer.expiration-time: 7d

pipeline:
  name: clicks
  mode: mirror
  once: true
