# Iceberg's table properties, and a partition transform.
source:
  type: mysql
  hostname: 127.0.0.1
  port: ${MYSQL_TCP_PORT}
  username: ${DATABASE}
  password: ${MYSQL_PWD}
  tables: ${DATABASE}.\.*
  server-time-zone: UTC

sink:
  type: iceberg
  catalog.properties.warehouse: ${WAREHOUSE}
  catalog.properties.type: hadoop
  catalog.properties.table-default.write.parquet.compression-codec: gzip
  table.properties.format-version: 2
  table.properties.write.metadata.delete-after-commit.enabled: true
  table.properties.write.metadata.previous-versions-max: 20
  table.properties.write.metadata.metrics.default: truncate(8)
  partition.key: ${DATABASE}.orders:bucket[4](id)

transform:
  - source-table: ${DATABASE}.orders
    table-options: write.target-file-size-bytes=67108864
