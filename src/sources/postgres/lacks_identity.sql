-- Whether Postgres refuses to update the table `c` of `pg_class` while its updates are published.
c.relkind = 'r' AND NOT EXISTS (
    SELECT FROM (
        SELECT ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = c.oid) WHERE c.relreplident = 'f'
        UNION ALL
        SELECT (i.indkey::int2[])[0:i.indnkeyatts - 1] FROM pg_index i
        WHERE i.indrelid = c.oid AND i.indimmediate AND i.indisvalid
          AND (c.relreplident = 'd' AND i.indisprimary OR c.relreplident = 'i' AND i.indisreplident)) logged (numbers)
    -- From version 18 on, an identity with a generated column does not count.
    WHERE current_setting('server_version_num')::int < 180000 OR NOT EXISTS (
        SELECT FROM pg_attribute g
        WHERE g.attrelid = c.oid AND g.attnum = ANY (numbers) AND g.attgenerated <> '' AND NOT g.attisdropped))
