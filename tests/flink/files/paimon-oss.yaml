# Paimon on Aliyun OSS.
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
  catalog.properties.fs.oss.endpoint: ${ENDPOINT}
  catalog.properties.fs.oss.region: cn-test
  catalog.properties.fs.oss.accessKeyId: tester
  catalog.properties.fs.oss.accessKeySecret: ${SECRET}
  catalog.properties.fs.oss.securityToken: ${SECRET}-token

pipeline:
  name: orders
  parallelism: 2
