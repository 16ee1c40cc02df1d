# Fills one wide row from the messages of three services. See docs/recipes/parcels.md.
source:
  type: file
  path: pipelines/parcels.jsonl
  format: json
  primary-key: parcel

sink:
  type: paimon
  catalog.properties.warehouse: lake
  table.properties.merge-engine: partial-update
  table.properties.fields.scanned_at.sequence-group: place,status
  table.properties.fields.billed_at.sequence-group: price

pipeline:
  name: parcels
  mode: mirror
  once: true
