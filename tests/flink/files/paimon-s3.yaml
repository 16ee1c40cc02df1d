# Paimon on a store with the API of S3.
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
  catalog.properties.s3.endpoint: ${ENDPOINT}
  catalog.properties.s3.access-key: tester
  catalog.properties.s3.secret-key: ${SECRET}
  catalog.properties.s3.path.style.access: true
  catalog.properties.s3.connection.maximum: 200

pipeline:
  name: orders
  parallelism: 2
