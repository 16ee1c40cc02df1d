# Iceberg with AWS Glue, on S3.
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
  catalog.properties.type: glue
  catalog.properties.glue.endpoint: ${CATALOG}
  catalog.properties.glue.skip-archive: true
  catalog.properties.client.region: us-east-1
  catalog.properties.io-impl: org.apache.iceberg.aws.s3.S3FileIO
  catalog.properties.s3.endpoint: ${ENDPOINT}
  catalog.properties.s3.access-key-id: tester
  catalog.properties.s3.secret-access-key: ${SECRET}

pipeline:
  name: orders
  parallelism: 2
