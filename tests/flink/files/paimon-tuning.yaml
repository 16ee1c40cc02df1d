# Options that tune Java Paimon, for all tables and in a transform.
source:
  type: mysql
  hostname: 127.0.0.1
  port: ${MYSQL_TCP_PORT}
  username: ${DATABASE}
  password: ${MYSQL_PWD}
  tables: ${DATABASE}.\.*
  server-time-zone: UTC

sink:
  type: paimon
  catalog.properties.metastore: filesystem
  catalog.properties.warehouse: ${WAREHOUSE}
  table.properties.file.compression: lz4
  table.properties.metadata.stats-mode: counts
  table.properties.write-buffer-size: 512 mb
  table.properties.sink.parallelism: 4
  table.properties.snapshot.expire.execution-mode: async
  table.properties.row-tracking.enabled: false
  table.properties.source.split.target-size: 64 mb

transform:
  - source-table: ${DATABASE}.orders
    table-options: write-buffer-size=1 gb,snapshot.num-retained.min=7
