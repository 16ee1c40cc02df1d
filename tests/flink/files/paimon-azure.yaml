# Paimon on Azure Data Lake Storage.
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
  catalog.properties.adls.connection-string.tester.dfs.core.windows.net: ${ENDPOINT}
  catalog.properties.fs.azure.account.key.tester.dfs.core.windows.net: ${SECRET}

pipeline:
  name: orders
  parallelism: 2
