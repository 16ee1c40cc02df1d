-- Returns a digest of the catalog rows on which the tables, their types, the user's rights and the publications depend.
-- Each change of a row makes a new version of it, with another place and writer, so no row's contents are needed.
-- Temporary tables are left out, because some applications create them all the time.
WITH temporary_tables AS (SELECT oid FROM pg_class WHERE relpersistence = 't' AND relkind <> 'c')
SELECT concat_ws(' ',
    count(*),
    sum(hashtidextended(place, (catalog_oid::int8 << 32) | writer::text::int8)),
    -- The table behind this view is not readable.
    (SELECT sum(hashtextextended(ROW(oid, rolname, rolsuper, rolinherit, rolbypassrls)::text, 0)) FROM pg_roles))
FROM (
    SELECT tableoid, ctid, xmin FROM pg_class WHERE oid NOT IN (TABLE temporary_tables)
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_attribute WHERE attnum > 0 AND attrelid NOT IN (TABLE temporary_tables)
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_attrdef WHERE adrelid NOT IN (TABLE temporary_tables)
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_index WHERE indrelid NOT IN (TABLE temporary_tables)
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_constraint WHERE conrelid NOT IN (TABLE temporary_tables)
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_inherits WHERE inhrelid NOT IN (TABLE temporary_tables)
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_type
              WHERE typnamespace NOT IN (SELECT oid FROM pg_namespace WHERE nspname ~ '^pg_temp_')
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_enum
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_namespace WHERE nspname !~ '^pg_(toast_)?temp_'
    -- The names of these objects appear in casts and in the expressions of generated columns.
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_collation WHERE oid >= 16384
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_proc WHERE oid >= 16384
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_operator WHERE oid >= 16384
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_ts_config
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_ts_dict
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_publication
    -- Each entry of a table or a schema depends on its publication.
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_depend WHERE refclassid = 'pg_publication'::regclass
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_auth_members
    UNION ALL SELECT tableoid, ctid, xmin FROM pg_database WHERE datname = current_database()
) versions (catalog_oid, place, writer)
