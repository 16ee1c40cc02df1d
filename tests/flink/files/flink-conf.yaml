# The Flink cluster's settings inside the file. The store's keys are Flink's too.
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

pipeline:
  name: orders
  flink-conf:
    execution:
      checkpointing:
        interval: ${INTERVAL}
        mode: EXACTLY_ONCE
    taskmanager.memory.process.size: 4g
    env.java.opts.all: -XX:+UseG1GC -Duser.timezone=Asia/Tokyo
    s3.endpoint: ${ENDPOINT}
    s3.access-key: tester
    s3.secret-key: ${SECRET}
    s3.path.style.access: true

transform:
  - source-table: ${DATABASE}.orders
    projection: id, item, HOUR(TO_TIMESTAMP_LTZ(id, 0)) AS hour_of_epoch
