-- Installs the guard. guard.rs fills in the condition from lacks_identity.sql and joins the lines, so every comment
-- needs a line of its own.
BEGIN;
-- The function runs with its owner's rights, so it needs a schema that nobody else has made or can write to.
DROP FUNCTION IF EXISTS inlet_guard.keep_tables_writable() CASCADE;
DROP SCHEMA IF EXISTS inlet_guard;
CREATE SCHEMA inlet_guard;
CREATE FUNCTION inlet_guard.keep_tables_writable() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = '5ms' SET jit = off AS $guard$
DECLARE
    attempts CONSTANT int := 8;
    is_locked_out boolean := false;
    replication_role text;
    call_stack text;
    tables oid[];
    entry record;
BEGIN
    FOR attempt IN 1..attempts LOOP
        -- Nothing that can fail is outside this block.
        BEGIN
            -- Sleeping outside the lock's queue, instead of waiting in it, cannot cause a deadlock.
            IF is_locked_out THEN
                PERFORM pg_sleep(0.04);
            END IF;
            IF current_setting('inlet_guard.is_running', true) = 'on' THEN
                RETURN;
            ELSIF tg_event = 'ddl_command_start' THEN
                -- Searching a long script before each of its statements would slow it down.
                IF octet_length(current_query()) > 100000 OR current_query() !~* 'unlogged' THEN
                    RETURN;
                END IF;
                -- A published table cannot be set unlogged. The statement has not run yet, so the table's name has to
                -- be parsed from the statement's text.
                tables := ARRAY(
                    SELECT c.oid
                    FROM regexp_matches(
                             current_query(),
                             'alter[[:space:]]+table[[:space:]]+(?:if[[:space:]]+exists[[:space:]]+)?(?:only[[:space:]]+)?'
                             || '(?:("(?:[^"]|"")+"|[[:alpha:]_][[:alnum:]_$]*)[.])?("(?:[^"]|"")+"|[[:alpha:]_][[:alnum:]_$]*)'
                             || '[[:space:]](?:[^;]*,)?[[:space:]]*set[[:space:]]+unlogged', 'gi') matched (names)
                    JOIN pg_class c ON c.relname = (parse_ident(names[2]))[1]::name
                    JOIN pg_namespace n ON n.oid = c.relnamespace
                    WHERE (names[1] IS NULL OR n.nspname = (parse_ident(names[1]))[1]::name)
                      AND c.relkind = 'r' AND pg_has_role(session_user, c.relowner, 'MEMBER'));
            ELSIF (SELECT bool_and(schema_name IS NOT DISTINCT FROM 'pg_temp') FROM pg_event_trigger_ddl_commands()) THEN
                RETURN;
            ELSE
                -- A statement can remove a replica identity through a cascade. The session's locks show all tables that
                -- the statement has affected.
                tables := ARRAY(
                    SELECT c.oid FROM pg_class c
                    WHERE c.oid = ANY (ARRAY(
                              SELECT relation FROM pg_locks
                              WHERE pid = pg_backend_pid() AND mode IN ('AccessExclusiveLock', 'ShareUpdateExclusiveLock')))
                      AND c.relpersistence = 'p' AND LACKS_IDENTITY);
            END IF;
            IF tables = '{}' THEN
                RETURN;
            END IF;
            FOR entry IN
                SELECT p.pubname, t.oid::regclass AS altered, listed.oid::regclass AS listed, r.oid IS NOT NULL AS is_seen
                FROM unnest(tables) t (oid)
                CROSS JOIN LATERAL (
                    SELECT t.oid
                    UNION SELECT relid::oid FROM pg_partition_ancestors(t.oid) WHERE tg_event = 'ddl_command_end') listed
                -- A pipeline has two publications. Only the first has updates and deletes.
                JOIN pg_publication main ON starts_with(main.pubname, 'inlet_')
                JOIN pg_publication inserts ON inserts.pubname = main.pubname || '_inserts' AND inserts.pubowner = main.pubowner
                JOIN pg_publication p ON p.oid = main.oid OR p.oid = inserts.oid AND tg_event = 'ddl_command_start'
                LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = listed.oid
                -- A transaction that keeps one snapshot does not see an entry that was added after it began, so it
                -- tries to drop the table even without seeing an entry.
                WHERE r.oid IS NOT NULL OR current_setting('transaction_isolation') IN ('repeatable read', 'serializable')
                ORDER BY p.oid
            LOOP
                PERFORM set_config('inlet_guard.is_running', 'on', true);
                -- Other event triggers must not run with this function's rights.
                IF replication_role IS NULL AND EXISTS (SELECT FROM pg_event_trigger WHERE evtenabled = 'O') THEN
                    replication_role := current_setting('session_replication_role');
                    SET LOCAL session_replication_role = replica;
                END IF;
                IF attempt < attempts OR NOT is_locked_out THEN
                    BEGIN
                        EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', entry.pubname, entry.listed);
                        RAISE LOG 'inlet_guard took % out of the publication %', entry.listed, entry.pubname;
                    EXCEPTION WHEN undefined_object THEN
                        -- The publication does not have the table.
                    END;
                ELSIF entry.is_seen AND tg_event = 'ddl_command_end' THEN
                    -- Another migration has locked the publication until it commits. Setting the identity needs only
                    -- the table's lock.
                    EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', entry.altered);
                    RAISE WARNING 'inlet_guard gave % REPLICA IDENTITY FULL, so that it can be updated', entry.altered
                    USING HINT = 'Once it has a primary key, set REPLICA IDENTITY DEFAULT.';
                END IF;
            END LOOP;
            IF replication_role IS NOT NULL THEN
                PERFORM set_config('session_replication_role', replication_role, true);
            END IF;
            PERFORM set_config('inlet_guard.is_running', 'off', true);
            RETURN;
        EXCEPTION WHEN OTHERS OR query_canceled THEN
            -- Cancellations are caught, so that a statement timeout never aborts the guard's work. The exception: if
            -- the guard has found no table to handle and the statement has more to do, the user's cancellation must
            -- still stop the statement.
            GET DIAGNOSTICS call_stack = PG_CONTEXT;
            IF SQLSTATE = '57014' AND coalesce(tables, '{}') = '{}'
               AND (tg_event = 'ddl_command_start' OR strpos(call_stack, chr(10)) > 0) THEN
                RAISE;
            END IF;
            is_locked_out := is_locked_out OR SQLSTATE = '55P03';
            replication_role := NULL;
            IF attempt = attempts THEN
                RAISE WARNING 'inlet_guard could not take a table out of a publication: %', SQLERRM;
            END IF;
        END;
    END LOOP;
END
$guard$;
REVOKE ALL ON FUNCTION inlet_guard.keep_tables_writable() FROM PUBLIC;
COMMENT ON SCHEMA inlet_guard IS 'Keeps the publications of inlet from failing statements. inlet teardown removes it.';
CREATE EVENT TRIGGER inlet_guard ON ddl_command_end EXECUTE FUNCTION inlet_guard.keep_tables_writable();
CREATE EVENT TRIGGER inlet_guard_unlogged ON ddl_command_start WHEN TAG IN ('ALTER TABLE')
EXECUTE FUNCTION inlet_guard.keep_tables_writable();
-- Migration tools may set session_replication_role, which disables triggers unless they are ENABLE ALWAYS.
ALTER EVENT TRIGGER inlet_guard ENABLE ALWAYS;
ALTER EVENT TRIGGER inlet_guard_unlogged ENABLE ALWAYS;
COMMIT
