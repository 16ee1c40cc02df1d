# Functions that Flink CDC 3.7 has gained.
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

transform:
  - source-table: ${DATABASE}.orders
    projection: >-
      id,
      TRY_CAST(item AS INT) AS number,
      REGEXP_COUNT(item, '[a-z]') AS letters,
      REGEXP_EXTRACT_ALL(item, '([aeiou])') AS vowels,
      DATE '2024-01-31' + INTERVAL '1' MONTH AS due
    filter: item SIMILAR TO '(pot|[0-9]+)' OR item LIKE 't!_%' ESCAPE '!'
