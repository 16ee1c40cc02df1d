# What the parts share. Each adds its name and its tables as flags.
source:
  type: postgres
  hostname: db.example.com
  username: inlet
  password: ${PGPASSWORD}
  database: shop
  # For a certificate from a private authority, also mount its file and name it in `ssl.ca`.
  ssl.mode: verify-full

sink:
  type: paimon
  catalog.properties.warehouse: s3://your-bucket/lake

pipeline:
  mode: mirror
  memory: 512MiB
