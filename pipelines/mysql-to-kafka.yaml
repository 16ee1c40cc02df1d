# Sends a MySQL database to one Kafka topic. `inlet sync kafka://localhost:9092/shop ./lake` takes it from there.
source:
  type: mysql
  hostname: ${MYSQL_HOST:-localhost}
  username: inlet
  password: ${MYSQL_PWD}
  database: shop

sink:
  type: kafka
  properties.bootstrap.servers: ${KAFKA_SERVERS:-localhost:9092}
  topic: shop
  partition.strategy: hash-by-key

pipeline:
  mode: mirror
