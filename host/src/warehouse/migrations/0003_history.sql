-- The tables whose earlier versions are being kept.
CREATE TABLE pritok_histories (
    table_name text PRIMARY KEY,
    -- No version that was valid at this time or later is missing.
    kept_since timestamptz NOT NULL,
    -- The columns that are excluded, and so are left out of the versions.
    omitted text[] NOT NULL
);

-- The versions that were replaced or deleted. A row's current version is the row itself.
CREATE TABLE pritok_versions (
    table_name text,
    valid_from timestamptz NOT NULL,
    valid_to timestamptz,
    id bigint GENERATED ALWAYS AS IDENTITY,
    -- By column, so that it stays readable when the table changes.
    data jsonb NOT NULL,
    PRIMARY KEY (table_name, valid_to, id)
);

-- Whether the source still had this stored row.
CREATE FUNCTION pritok_row_counts(name text, data jsonb) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF data -> 'is_deleted_or_empty' IS DISTINCT FROM 'true' THEN
        RETURN true;
    ELSIF NOT data ?& '{Ref_Key,exchange_message_no}' THEN
        RETURN false;
    END IF;
    RETURN EXISTS (SELECT FROM pritok_marked_rows WHERE (ref, table_name) = ((data ->> 'Ref_Key')::uuid, name)
                                                    AND lines >= coalesce((data ->> 'LineNumber')::numeric, 1));
END $$;

-- The arguments are the table's name, which a chunk of a hypertable does not have, and the omitted columns.
CREATE FUNCTION pritok_keep_version() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    -- A write's stamp, so that a row that is deleted and inserted again has no two versions at one moment.
    ended timestamptz := coalesce(nullif(current_setting('pritok.stamp', true), '')::timestamptz, clock_timestamp());
    data jsonb;
BEGIN
    IF TG_OP = 'TRUNCATE' THEN
        EXECUTE format(
            'INSERT INTO pritok_versions (table_name, valid_from, valid_to, data)
             SELECT $1, merged_on, $2, to_jsonb(t.*) - $3 FROM %s t WHERE merged_on < $2 AND pritok_row_counts($1, to_jsonb(t.*))',
            TG_RELID::regclass)
        USING TG_ARGV[0], ended, TG_ARGV[1:];
        RETURN NULL;
    ELSIF TG_OP = 'UPDATE' THEN
        ended := NEW.merged_on;
    END IF;
    data := to_jsonb(OLD);
    IF OLD.merged_on < ended AND pritok_row_counts(TG_ARGV[0], data) THEN
        INSERT INTO pritok_versions (table_name, valid_from, valid_to, data)
        VALUES (TG_ARGV[0], OLD.merged_on, ended, data - TG_ARGV[1:]);
    END IF;
    RETURN NULL;
END $$;
REVOKE EXECUTE ON FUNCTION pritok_keep_version FROM PUBLIC;

-- When 1C deletes what was marked for deletion, the stored rows do not change. Their versions still end.
CREATE FUNCTION pritok_keep_marked_versions() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
    history pritok_histories;
BEGIN
    FOR history IN SELECT * FROM pritok_histories WHERE table_name = NEW.table_name LOOP
        EXECUTE format(
            'INSERT INTO pritok_versions (table_name, valid_from, valid_to, data)
             SELECT $1, merged_on, $2, to_jsonb(t.*) - $3 FROM %I.%I t
             WHERE "Ref_Key" = $4 AND merged_on < $2
               AND coalesce((to_jsonb(t.*) ->> ''LineNumber'')::numeric, 1) BETWEEN $5 + 1 AND $6',
            TG_TABLE_SCHEMA, NEW.table_name)
        USING NEW.table_name, NEW.merged_on, history.omitted, NEW.ref, NEW.lines, OLD.lines;
    END LOOP;
    RETURN NULL;
END $$;
CREATE TRIGGER pritok_keep_versions AFTER UPDATE ON pritok_marked_rows FOR EACH ROW WHEN (NEW.lines < OLD.lines)
    EXECUTE FUNCTION pritok_keep_marked_versions();

-- Whether a value of a version reads the same in a column of this type.
CREATE FUNCTION pritok_value_fits(value text, type text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    fits boolean;
BEGIN
    EXECUTE format('SELECT to_jsonb($1::%s) #>> ''{}'' = $1', type) INTO fits USING value;
    RETURN fits;
EXCEPTION WHEN data_exception THEN
    RETURN false;
END $$;
