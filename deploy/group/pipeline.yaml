source:
  type: kafka
  properties.bootstrap.servers: kafka.example.com:9093
  # With a user, inlet connects over TLS and verifies the brokers' certificates.
  username: inlet
  password: ${KAFKA_PASSWORD}
  topic-pattern: shop\..*

sink:
  type: paimon
  catalog.properties.warehouse: s3://your-bucket/lake

pipeline:
  name: shop
  mode: mirror
  group: inlet-shop
  memory: 512MiB
