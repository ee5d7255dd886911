-- An entry that is only marked for deletion has the same flag as a deleted one, and so have the lines that were removed
-- from it. This table tells them apart: in each table of such an entry, the first `lines` rows still exist in 1C.
CREATE TABLE pritok_marked_rows (
    ref uuid,
    table_name text,
    -- 0 once the entry is deleted, or is no longer marked.
    lines integer NOT NULL,
    merged_on timestamptz NOT NULL,
    PRIMARY KEY (ref, table_name)
);
CREATE INDEX ON pritok_marked_rows (merged_on);

-- Earlier formats did not record it. The mark has stamped the lines that an entry had then.
DO $$
DECLARE
    own record;
    part record;
    found_rows pritok_marked_rows[];
BEGIN
    CREATE TEMP TABLE pritok_flagged ON COMMIT DROP AS
    SELECT relname::text AS name, bool_or(attname = 'LineNumber') AS is_part
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_attribute ON attrelid = c.oid
    WHERE nspname = current_schema() AND relkind = 'r' AND has_table_privilege(c.oid, 'SELECT')
      AND relname !~ '_old_[0-9]+$'
      AND (attname, atttypid) IN (('Ref_Key', 'uuid'::regtype), ('DeletionMark', 'boolean'::regtype),
                                  ('LineNumber', 'bigint'::regtype), ('is_deleted_or_empty', 'boolean'::regtype),
                                  ('merged_on', 'timestamptz'::regtype), ('exchange_message_no', 'bigint'::regtype))
    GROUP BY relname HAVING count(*) = 5 AND bool_or(attname = 'Ref_Key') AND bool_or(attname = 'merged_on');
    FOR own IN SELECT name FROM pritok_flagged WHERE NOT is_part LOOP
        FOR part IN SELECT * FROM pritok_flagged
                    WHERE name = own.name OR is_part AND starts_with(name, left(own.name || '_', 58)) ORDER BY is_part LOOP
            -- The rollback of this block frees the locks. The server has too few for thousands of tables.
            BEGIN
                EXECUTE format(
                    CASE WHEN part.is_part THEN
                        'SELECT array_agg(ROW(ref, $1, lines, stamp)::pritok_marked_rows) FROM (
                             SELECT o."Ref_Key", max(p."LineNumber"), max(p.merged_on) FROM %I o JOIN %I p USING ("Ref_Key")
                             WHERE o."DeletionMark" AND p.merged_on >= o.merged_on
                               AND jsonb_strip_nulls(to_jsonb(p)) - $2 <> ''{}'' GROUP BY 1) marked (ref, lines, stamp)'
                    ELSE 'SELECT array_agg(ROW("Ref_Key", $1, 1, coalesce(merged_on, now()))::pritok_marked_rows)
                          FROM %I WHERE "DeletionMark"' END, own.name, part.name)
                INTO found_rows
                USING part.name, '{Ref_Key,LineNumber,is_deleted_or_empty,merged_on,inserted_on,exchange_message_no}'::text[];
                RAISE SQLSTATE 'PR001';
            EXCEPTION WHEN SQLSTATE 'PR001' THEN
                INSERT INTO pritok_marked_rows SELECT * FROM unnest(found_rows) ON CONFLICT DO NOTHING;
            END;
            EXIT WHEN found_rows IS NULL AND NOT part.is_part;
        END LOOP;
    END LOOP;
END $$;

-- The objects for which a job must know each entry that arrives, changed or not.
CREATE TABLE pritok_followed_objects (object text PRIMARY KEY);

-- Those entries, until the job has dealt with them. Writers only append, so none waits for the job.
CREATE TABLE pritok_followed_keys (
    object text,
    id bigint GENERATED ALWAYS AS IDENTITY,
    key text[] NOT NULL,
    arrived_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    attempts integer NOT NULL DEFAULT 0,
    retry_at timestamptz NOT NULL DEFAULT '-infinity',
    PRIMARY KEY (object, id)
);
