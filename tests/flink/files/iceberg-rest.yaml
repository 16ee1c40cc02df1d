# Iceberg with a REST catalog, whose warehouse is a location.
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
  catalog.properties.catalog-impl: org.apache.iceberg.rest.RESTCatalog
  catalog.properties.uri: ${CATALOG}
  catalog.properties.token: ${SECRET}
  catalog.properties.io-impl: org.apache.iceberg.hadoop.HadoopFileIO

pipeline:
  name: orders
  parallelism: 2
