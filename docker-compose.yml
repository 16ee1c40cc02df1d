# One demo for each source: `docker compose --profile NAME up`, and then
# http://127.0.0.1:8181/#token=inlet-demo. See docs/demos.md.
name: inlet

x-patience: &patience
  interval: 5s
  timeout: 20s
  start_period: 3m

x-healthy: &healthy
  condition: service_healthy

x-finished: &finished
  condition: service_completed_successfully

x-environment: &environment
  # inlet listens on all addresses of its container, for which it needs a token.
  INLET_TOKEN: inlet-demo
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_ACCESS_KEY_ID: inlet
  AWS_SECRET_ACCESS_KEY: inlet-demo
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-inlet: &inlet
  build: .
  entrypoint: [inlet, run, --checkpoint-interval, 1s, --listen, "0.0.0.0:8181"]
  volumes: ["./pipelines:/pipelines:ro"]
  ports: ["127.0.0.1:8181:8181"]
  healthcheck:
    <<: *patience
    # The image has no HTTP client but bash.
    test:
      - CMD
      - bash
      - -c
      - exec 3<>/dev/tcp/127.0.0.1/8181 && printf 'GET /readyz HTTP/1.0\r\n\r\n' >&3 && head -1 <&3 | grep -q ' 200 '

x-feed: &feed
  build: demos
  init: true

services:
  s3:
    # A community build, since MinIO has withdrawn its own images.
    image: pgsty/minio:RELEASE.2026-08-04T00-00-00Z@sha256:b6bfe7239bfc83fb90d31612d9704d86039dd714f7904b3f1ad68f211e602372
    # A folder that is there at the start becomes a bucket.
    entrypoint: [sh, -c, mkdir -p /data/lake && exec docker-entrypoint.sh server /data]
    environment:
      MINIO_ROOT_USER: inlet
      MINIO_ROOT_PASSWORD: inlet-demo
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    ports: ["127.0.0.1:19000:9000"]
    healthcheck:
      <<: *patience
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9000/minio/health/cluster"]

  postgres:
    # The empty profile is the one that is active when none is named.
    profiles: &postgres [postgres, ""]
    image: &postgres-image postgres:17.11-trixie
    command: [postgres, -c, wal_level=logical]
    environment:
      POSTGRES_PASSWORD: inlet-demo
    volumes: ["./demos/sql/postgres-seed.sql:/docker-entrypoint-initdb.d/seed.sql:ro"]
    ports: ["127.0.0.1:15432:5432"]
    healthcheck:
      <<: *patience
      # Over TCP, which opens only after the seed.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]

  postgres-traffic:
    profiles: *postgres
    image: *postgres-image
    init: true
    stop_signal: SIGTERM
    entrypoint: [sh, /demos/repeat.sh, /demos/sql/postgres-traffic.sql]
    command: [psql, --quiet, --variable=ON_ERROR_STOP=1, --host=postgres, --username=postgres]
    environment:
      PGPASSWORD: inlet-demo
    volumes: ["./demos:/demos:ro"]
    depends_on: { postgres: *healthy }

  postgres-inlet:
    <<: *inlet
    profiles: *postgres
    command: [/pipelines/postgres.yaml]
    environment:
      <<: *environment
      WAREHOUSE: s3://lake/postgres
      PGHOST: postgres
      PGPASSWORD: inlet-demo
    depends_on: { s3: *healthy, postgres: *healthy }

  mysql:
    profiles: [mysql]
    image: &mysql-image mysql:8.4.11
    environment:
      MYSQL_ROOT_PASSWORD: inlet-demo
    volumes: ["./demos/sql/mysql-seed.sql:/docker-entrypoint-initdb.d/seed.sql:ro"]
    ports: ["127.0.0.1:13306:3306"]
    healthcheck:
      <<: *patience
      # Over TCP, which opens only after the seed.
      test: [CMD, mysqladmin, ping, --host=127.0.0.1, --user=root, --password=inlet-demo]

  mysql-traffic:
    profiles: [mysql]
    image: *mysql-image
    init: true
    entrypoint: [sh, /demos/repeat.sh, /demos/sql/mysql-traffic.sql]
    command: [mysql, --host=mysql, --user=root]
    environment:
      MYSQL_PWD: inlet-demo
    volumes: ["./demos:/demos:ro"]
    depends_on: { mysql: *healthy }

  mysql-inlet:
    <<: *inlet
    profiles: [mysql]
    command: [/pipelines/mysql.yaml]
    environment:
      <<: *environment
      WAREHOUSE: s3://lake/mysql
      MYSQL_HOST: mysql
      MYSQL_PWD: inlet-demo
    depends_on: { s3: *healthy, mysql: *healthy }

  mongodb:
    profiles: [mongodb]
    # The images of version 8 refuse to start on some recent Linux kernels.
    image: mongo:7.0.40
    command: [mongod, --replSet, rs0, --quiet]
    ports: ["127.0.0.1:17017:27017"]
    healthcheck:
      <<: *patience
      test: [CMD, mongosh, --quiet, --eval, db.hello()]

  mongodb-seed:
    <<: *feed
    profiles: [mongodb]
    command: [seed, mongodb, "mongodb:27017"]
    depends_on: { mongodb: *healthy }

  mongodb-traffic:
    <<: *feed
    profiles: [mongodb]
    command: [traffic, mongodb, "mongodb:27017"]
    depends_on: { mongodb-seed: *finished }

  mongodb-inlet:
    <<: *inlet
    profiles: [mongodb]
    command: [/pipelines/mongodb.yaml]
    environment:
      <<: *environment
      WAREHOUSE: s3://lake/mongodb
      MONGODB_HOSTS: mongodb:27017
      MONGODB_PASSWORD: inlet-demo
    depends_on: { s3: *healthy, mongodb-seed: *finished }

  kafka:
    profiles: [kafka]
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    healthcheck:
      <<: *patience
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --list]

  kafka-seed:
    <<: *feed
    profiles: [kafka]
    command: [seed, kafka, "kafka:9092"]
    depends_on: { kafka: *healthy }

  kafka-traffic:
    <<: *feed
    profiles: [kafka]
    command: [traffic, kafka, "kafka:9092"]
    depends_on: { kafka-seed: *finished }

  kafka-inlet:
    <<: *inlet
    profiles: [kafka]
    command: [/pipelines/kafka.yaml]
    environment:
      <<: *environment
      WAREHOUSE: s3://lake/kafka
      KAFKA_SERVERS: kafka:9092
    depends_on: { s3: *healthy, kafka-seed: *finished }

  redpanda:
    profiles: [redpanda]
    image: redpandadata/redpanda:v26.2.7
    command:
      - redpanda
      - start
      - --mode=dev-container
      - --smp=1
      - --kafka-addr=0.0.0.0:9092
      - --advertise-kafka-addr=redpanda:9092
    healthcheck:
      <<: *patience
      test: [CMD, rpk, cluster, health]

  redpanda-seed:
    <<: *feed
    profiles: [redpanda]
    command: [seed, kafka, "redpanda:9092"]
    depends_on: { redpanda: *healthy }

  redpanda-traffic:
    <<: *feed
    profiles: [redpanda]
    command: [traffic, kafka, "redpanda:9092"]
    depends_on: { redpanda-seed: *finished }

  redpanda-inlet:
    <<: *inlet
    profiles: [redpanda]
    command: [/pipelines/kafka.yaml]
    environment:
      <<: *environment
      WAREHOUSE: s3://lake/redpanda
      KAFKA_SERVERS: redpanda:9092
    depends_on: { s3: *healthy, redpanda-seed: *finished }

  pulsar:
    profiles: [pulsar]
    image: apachepulsar/pulsar:4.2.4
    command:
      - sh
      - -c
      - >-
        bin/apply-config-from-env.py conf/standalone.conf &&
        exec bin/pulsar standalone --advertised-address pulsar --no-functions-worker --no-stream-storage
    environment:
      PULSAR_MEM: -Xmx512m -XX:MaxDirectMemorySize=512m
      # Otherwise the broker may drop the seed before inlet has subscribed.
      PULSAR_PREFIX_defaultRetentionTimeInMinutes: -1
      PULSAR_PREFIX_defaultRetentionSizeInMB: -1
    healthcheck:
      <<: *patience
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8080/admin/v2/namespaces/public/default"]

  pulsar-seed:
    <<: *feed
    profiles: [pulsar]
    command: [seed, pulsar, "pulsar://pulsar:6650"]
    depends_on: { pulsar: *healthy }

  pulsar-traffic:
    <<: *feed
    profiles: [pulsar]
    command: [traffic, pulsar, "pulsar://pulsar:6650"]
    depends_on: { pulsar-seed: *finished }

  pulsar-inlet:
    <<: *inlet
    profiles: [pulsar]
    command: [/pipelines/pulsar.yaml]
    environment:
      <<: *environment
      WAREHOUSE: s3://lake/pulsar
      PULSAR_URL: pulsar://pulsar:6650
    depends_on: { s3: *healthy, pulsar-seed: *finished }
