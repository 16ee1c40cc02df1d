# Paimon's own Iceberg metadata.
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
  table.properties.metadata.iceberg.storage: table-location
  table.properties.metadata.iceberg.previous-versions-max: 5

pipeline:
  name: orders
  parallelism: 2
