# Paimon with a Hive metastore.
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
  catalog.properties.metastore: hive
  catalog.properties.uri: ${CATALOG}
  catalog.properties.warehouse: ${WAREHOUSE}
  catalog.properties.hive-conf-dir: /etc/hive/conf
  catalog.properties.lock.enabled: true
  table.properties.metastore.partitioned-table: true

pipeline:
  name: orders
  parallelism: 2
