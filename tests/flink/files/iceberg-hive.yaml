# Iceberg with a Hive metastore.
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
  catalog.properties.type: hive
  catalog.properties.uri: ${CATALOG}
  catalog.properties.clients: 5

pipeline:
  name: orders
  parallelism: 2
