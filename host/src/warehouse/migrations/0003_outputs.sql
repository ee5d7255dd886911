-- The `tables` of an output, as they are written in the settings. NULL for any other handler.
ALTER TABLE handlers_1c ADD output_tables text[];

-- Which tables of an output have changed, so that a call does not have to look into thousands of them. Only a
-- transaction that has locked the output's row in handlers_1c writes here.
CREATE TABLE pritok_output_signals (
    output text REFERENCES handlers_1c ON DELETE CASCADE ON UPDATE CASCADE,
    table_name text,
    changes bigint NOT NULL DEFAULT 0,
    -- The changes after which the table must be copied again.
    reshapes bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (table_name, output)
);

-- How far each table has been sent. It is a separate table, so that no writer waits for a call of an output.
CREATE TABLE pritok_output_progress (
    output text,
    table_name text,
    progress jsonb NOT NULL,
    -- The counts of signals and rebuild requests that it has fully answered. NULL while it has more to send.
    done_for text,
    attempted_at timestamptz NOT NULL,
    PRIMARY KEY (table_name, output),
    FOREIGN KEY (table_name, output) REFERENCES pritok_output_signals ON DELETE CASCADE ON UPDATE CASCADE
);

-- The deleted rows of a table that an output no longer reads are not kept for it. So its progress must go at once.
CREATE FUNCTION pritok_list_output_tables() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    tables text[] := CASE WHEN NEW.output_tables IS NOT NULL THEN array_remove(NEW.update_on, NULL) END;
BEGIN
    DELETE FROM pritok_output_signals WHERE output = NEW.name AND table_name NOT IN (SELECT unnest(tables));
    INSERT INTO pritok_output_signals (output, table_name) SELECT NEW.name, unnest(tables) ON CONFLICT DO NOTHING;
    RETURN NULL;
END $$;
CREATE TRIGGER pritok_list_output_tables AFTER UPDATE OF update_on ON handlers_1c FOR EACH ROW
    WHEN (coalesce(NEW.output_tables, OLD.output_tables) IS NOT NULL) EXECUTE FUNCTION pritok_list_output_tables();

CREATE OR REPLACE FUNCTION pritok_signal(tables text[], full_load boolean, new_shape boolean) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    signalled bigint;
    outputs text[];
BEGIN
    WITH readers AS (
        UPDATE handlers_1c
        SET update_is_required = true,
            signal_count = signal_count + 1,
            full_rebuild_is_required = full_rebuild_is_required OR new_shape,
            shape_count = shape_count + new_shape::integer
        WHERE name IN (
            SELECT name FROM handlers_1c WHERE update_on && tables AND (on_full_load OR NOT full_load)
            ORDER BY name FOR NO KEY UPDATE)
        RETURNING name, output_tables IS NOT NULL AS is_output)
    SELECT count(*), array_agg(name) FILTER (WHERE is_output) INTO signalled, outputs FROM readers;
    IF outputs IS NOT NULL THEN
        UPDATE pritok_output_signals SET changes = changes + 1, reshapes = reshapes + new_shape::integer
        WHERE table_name = ANY(tables) AND output = ANY(outputs);
    END IF;
    IF signalled > 0 THEN
        PERFORM pg_notify('pritok_handlers', current_schema());
    END IF;
END $$;
