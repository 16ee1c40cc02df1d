# A file that asks for ORC.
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
  table.properties.file.format: orc
  table.properties.file.compression: zlib
  table.properties.orc.stripe.size: 67108864

pipeline:
  name: orders
  parallelism: 2
