-- Returns one JSON document for each table. `members` lists the relations that hold the table's rows: its partitions,
-- or the table itself and all tables that inherit from it. $1 has the oids of the tables that are locked exclusively.
SELECT n.nspname::text, c.relname::text, json_build_object(
    'oid', c.oid::int8,
    'partitioned', c.relkind = 'p',
    -- Only built-in operator classes and deterministic collations compare values as the lake does.
    'partition_column', (
        SELECT nullif(p.partattrs[0], 0) FROM pg_partitioned_table p
        WHERE p.partrelid = c.oid AND p.partnatts = 1 AND p.partstrat IN ('r', 'l') AND p.partclass[0] < 16384
          AND NOT EXISTS (SELECT FROM pg_collation o WHERE o.oid = p.partcollation[0] AND NOT o.collisdeterministic)),
    'members', coalesce(members.list, '[]'),
    'size', json_build_object('rows', coalesce(members.rows, 0), 'bytes', coalesce(members.bytes, 0)),
    'revision', c.xmin::text::int8,
    'readable', (has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT')) IS NOT FALSE,
    'hides_rows', row_security_active(c.oid),
    'owned', pg_has_role(c.relowner, 'USAGE') IS TRUE,
    'owner', (SELECT rolname FROM pg_roles WHERE oid = c.relowner AND NOT pg_has_role(oid, current_user, 'MEMBER')),
    'columns_ever', c.relnatts,
    'server', current_setting('server_version_num')::int / 10000,
    'keys', (
        SELECT coalesce(json_agg(json_build_object(
            -- A constraint keeps its oid when its index is rebuilt.
            'oid', coalesce(
                (SELECT min(k.oid::int8) FROM pg_constraint k WHERE k.conrelid = c.oid AND k.conindid = i.indexrelid AND k.contype IN ('p', 'u')),
                i.indexrelid::int8),
            'is_primary', i.indisprimary,
            'columns', (i.indkey::int2[])[0:i.indnkeyatts - 1]
        ) ORDER BY i.indisprimary DESC, i.indisreplident DESC, i.indkey::text), '[]')
        FROM pg_index i
        WHERE i.indrelid = c.oid AND i.indisunique AND i.indimmediate AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL),
    'columns', (
        SELECT coalesce(json_agg(json_build_object(
            'number', a.attnum, 'name', a.attname, 'type_oid', a.atttypid::int8, 'modifier', a.atttypmod,
            'dimensions', a.attndims, 'revision', a.xmin::text,
            'readable', has_column_privilege(c.oid, a.attnum, 'SELECT') IS NOT FALSE,
            'required', a.attnotnull AND NOT EXISTS (
                SELECT FROM pg_constraint k WHERE k.conrelid = c.oid AND k.contype = 'n' AND NOT k.convalidated AND k.conkey = ARRAY[a.attnum]),
            'cast', format_type(a.atttypid, a.atttypmod) || coalesce(' COLLATE ' || nullif(a.attcollation, 0)::regcollation, ''),
            'generation', (
                SELECT json_build_object(
                    -- Printing an expression needs a lock on its table.
                    'expression', coalesce(CASE WHEN c.oid <> ALL ($1::oid[]) THEN pg_get_expr(d.adbin, d.adrelid) END, ''),
                    'inputs', ARRAY(SELECT DISTINCT m[1]::int2 FROM regexp_matches(d.adbin::text, ':varattno (-?\d+)', 'g') m),
                    -- Dependencies on built-in objects are not recorded. Postgres 14 records a dependency for the
                    -- column, and later versions record it for the expression.
                    'replaceable', EXISTS (
                        SELECT FROM pg_depend u
                        WHERE (u.classid = 'pg_attrdef'::regclass AND u.objid = d.oid
                               OR u.classid = 'pg_class'::regclass AND u.objid = c.oid AND u.objsubid = a.attnum)
                          AND u.refclassid = ANY ('{pg_proc, pg_operator, pg_ts_config, pg_ts_dict}'::regclass[]) AND u.refobjid >= 16384))
                FROM pg_attrdef d WHERE a.attgenerated <> '' AND d.adrelid = c.oid AND d.adnum = a.attnum),
            'old_rows_show', ARRAY(
                SELECT DISTINCT m.attmissingval::text FROM pg_attribute m WHERE m.attrelid = ANY (members.oids) AND m.attname = a.attname)
        ) ORDER BY a.attnum), '[]')
        FROM pg_attribute a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped)
)::text
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
CROSS JOIN LATERAL (
    WITH RECURSIVE tree (oid, attached, top) AS (
        SELECT c.oid, 0::int8, NULL::oid
        UNION ALL
        SELECT i.inhrelid, tree.attached + i.xmin::text::int8, coalesce(tree.top, i.inhrelid)
        FROM pg_inherits i JOIN tree ON i.inhparent = tree.oid)
    SELECT
        array_agg(l.oid) AS oids,
        json_agg(json_build_object(
            'oid', l.oid::int8, 'file', l.relfilenode::int8, 'attached', tree.attached,
            -- Without the oid of a table, printing a bound takes no lock.
            'bound', (SELECT pg_get_expr(t.relpartbound, 0) FROM pg_class t WHERE t.oid = tree.top),
            'name', format('%s.%I', l.relnamespace::regnamespace, l.relname),
            'logged', l.relpersistence = 'p' AND l.relkind = 'r', 'foreign', l.relkind = 'f',
            'owned', pg_has_role(l.relowner, 'USAGE') IS TRUE,
            'inserted', pg_stat_get_tuples_inserted(l.oid),
            'changed', pg_stat_get_tuples_updated(l.oid) + pg_stat_get_tuples_deleted(l.oid),
            -- From version 18 on, a published table with a generated column cannot be updated under this identity.
            'logs_whole_rows', l.relreplident = 'f' AND (current_setting('server_version_num')::int < 180000 OR NOT EXISTS (
                SELECT FROM pg_attribute g WHERE g.attrelid = l.oid AND g.attgenerated <> '' AND NOT g.attisdropped)),
            'identity', ARRAY(
                SELECT a.attname FROM pg_index i
                JOIN pg_attribute a ON a.attrelid = l.oid AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
                WHERE i.indrelid = l.oid AND i.indimmediate AND i.indisvalid
                  AND (l.relreplident = 'd' AND i.indisprimary OR l.relreplident = 'i' AND i.indisreplident))
        ) ORDER BY l.oid) AS list,
        sum(greatest(l.reltuples, pg_stat_get_live_tuples(l.oid)))::int8 AS rows,
        sum(l.relpages::int8 * current_setting('block_size')::int8) AS bytes
    -- A child can inherit along several paths. A query does not show the temporary children of other sessions.
    FROM (SELECT oid, sum(attached)::int8 AS attached, min(top) AS top FROM tree GROUP BY oid) tree JOIN pg_class l USING (oid)
    WHERE l.relkind <> 'p' AND l.relpersistence <> 't') members
WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND n.nspname <> 'information_schema' AND n.nspname !~ '^pg_'
