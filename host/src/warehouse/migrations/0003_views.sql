-- What $metadata says about each table of 1C besides its columns.
CREATE TABLE pritok_meanings (origin text PRIMARY KEY, meaning jsonb NOT NULL);

-- The names that views and their long columns were given. The scope is the kind of schema, or the view.
CREATE TABLE pritok_view_names (
    scope text,
    origin text,
    name text NOT NULL,
    PRIMARY KEY (scope, origin)
);

-- The views and functions that Pritok keeps.
CREATE TABLE pritok_views (
    schema_name text,
    name text,
    -- The types of a function's arguments, in brackets. Empty for a view.
    arguments text,
    -- NULL until it is created. An object is Pritok's if it has this OID or, after a restore, Pritok's comment.
    object_id oid,
    -- Of its definition. NULL while it must be made again.
    digest text,
    error text,
    -- A view in the warehouse's schema with the same rows. Marts read that one, since they can follow it.
    same_as text,
    PRIMARY KEY (schema_name, name, arguments)
);

-- Each of them with the object that has its name now, if there is one.
CREATE VIEW pritok_view_objects AS
SELECT v.*, found_id,
       found_id IS NOT NULL AND CASE WHEN found_id = object_id THEN true ELSE (
           -- A warehouse that is gone may be this one under its old name.
           SELECT owner IS NOT NULL AND NOT EXISTS (
               SELECT FROM pg_class JOIN pg_namespace w ON w.oid = relnamespace
               WHERE relname = 'pritok_views' AND w.nspname = owner::name AND w.nspname <> current_schema())
           FROM substring(obj_description(found_id, CASE arguments WHEN '' THEN 'pg_class' ELSE 'pg_proc' END)
                          FROM 'Pritok keeps this current from the schema (.*)[.]$') AS owner) END AS is_ours
FROM pritok_views v LEFT JOIN pg_namespace n ON nspname = schema_name::name,
     LATERAL (SELECT CASE arguments
         WHEN '' THEN (SELECT oid FROM pg_class WHERE (relnamespace, relname) = (n.oid, name::name))
         ELSE (SELECT oid FROM pg_proc WHERE (pronamespace, proname) = (n.oid, name::name)
                                         AND '(' || oidvectortypes(proargtypes) || ')' = arguments) END OFFSET 0) found (found_id);

CREATE TABLE pritok_views_state (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    -- What pritok_views_version() gave before the views were last made to fit the tables.
    version text,
    -- The views and the names of references hold all that the tables had at this time.
    caught_up_at timestamptz
);

-- The readable name of each catalog item and document. A composite field can point into any table, so it joins this one.
CREATE TABLE pritok_reference_names (
    ref uuid,
    object text,
    name text,
    merged_on timestamptz NOT NULL,
    PRIMARY KEY (ref, object)
);
CREATE INDEX ON pritok_reference_names (merged_on);

-- How far the names of each object have been copied.
CREATE TABLE pritok_reference_name_sources (
    object text PRIMARY KEY,
    table_name text NOT NULL,
    -- SQL for the name of the row `t`.
    expression text NOT NULL,
    done_at timestamptz NOT NULL DEFAULT '-infinity',
    -- The object's inserted and updated rows in pritok_totals at that time. NULL while more rows are on their way.
    changes bigint
);

CREATE VIEW pritok_reference_names_due AS
SELECT s.*, coalesce(t.changes, 0) AS changes_now
FROM pritok_reference_name_sources s
     LEFT JOIN (SELECT object, sum(inserted + updated)::bigint AS changes FROM pritok_totals GROUP BY 1) t USING (object)
WHERE s.changes IS DISTINCT FROM coalesce(t.changes, 0);

-- The monthly totals of registers. Each has two tables: `name`, and `name` followed by `_recorders`.
CREATE TABLE pritok_monthly_totals (
    name text PRIMARY KEY,
    register text NOT NULL,
    -- They hold every movement that was stored up to this time.
    done_at timestamptz NOT NULL,
    -- A query for the months in which movements have changed after the time $1.
    changed_months text NOT NULL,
    -- TRUNCATE, DROP and a change of type leave no stamp, but they give a table another file.
    tables text[] NOT NULL,
    files text NOT NULL
);

CREATE FUNCTION pritok_files(tables text[]) RETURNS text LANGUAGE sql STABLE PARALLEL SAFE AS $$
    SELECT ARRAY(SELECT pg_relation_filenode(to_regclass(quote_ident(name))) FROM unnest(tables) AS name)::text;
$$;

-- The totals of all months before this one are equal to the movements.
CREATE FUNCTION pritok_totals_until(totals text) RETURNS timestamp LANGUAGE plpgsql STABLE PARALLEL SAFE SECURITY DEFINER
SET search_path FROM CURRENT SET enable_seqscan = off SET jit = off AS $$
DECLARE
    state pritok_monthly_totals;
    first_changed timestamp;
BEGIN
    SELECT * INTO state FROM pritok_monthly_totals WHERE name = totals AND files = pritok_files(tables);
    IF NOT FOUND THEN
        RETURN '-infinity';
    END IF;
    EXECUTE format('SELECT min(month) FROM (%s) changed', state.changed_months) INTO first_changed USING state.done_at;
    RETURN coalesce(first_changed, 'infinity');
END $$;

-- Changes with the structure of a replicated table, and with all else that the views are made from.
CREATE FUNCTION pritok_views_version() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT md5(concat_ws(' ',
        (SELECT ROW(count(*), sum(c.xmin::text::bigint)) FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
         WHERE nspname = current_schema() AND relkind IN ('r', 'p')
           AND (relname::text IN (SELECT name FROM pritok_names WHERE scope = '') OR relname::text IN (SELECT name FROM pritok_targets))),
        (SELECT ROW(count(*), sum(xmin::text::bigint)) FROM pritok_meanings),
        ARRAY(SELECT ROW(setting, pattern) FROM pritok_exclusions ORDER BY 1),
        ARRAY(SELECT ROW(table_name, omitted) FROM pritok_histories ORDER BY 1),
        ARRAY(SELECT name FROM pritok_monthly_totals ORDER BY 1),
        ARRAY(SELECT object FROM pritok_followed_objects ORDER BY 1)));
$$;

-- The type of a composite value as 1C writes it.
CREATE FUNCTION pritok_type_name(type text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE AS $$
    SELECT CASE split_part(type, '_', 1)
        WHEN '' THEN NULL WHEN 'Undefined' THEN NULL
        WHEN 'String' THEN 'Строка' WHEN 'Boolean' THEN 'Булево' WHEN 'DateTime' THEN 'Дата'
        WHEN 'Double' THEN 'Число' WHEN 'Int16' THEN 'Число' WHEN 'Int32' THEN 'Число' WHEN 'Int64' THEN 'Число'
        WHEN 'Catalog' THEN 'Справочник.' || substr(type, 9)
        WHEN 'Document' THEN 'Документ.' || substr(type, 10)
        WHEN 'Task' THEN 'Задача.' || substr(type, 6)
        WHEN 'BusinessProcess' THEN 'БизнесПроцесс.' || substr(type, 17)
        WHEN 'ExchangePlan' THEN 'ПланОбмена.' || substr(type, 14)
        WHEN 'ChartOfAccounts' THEN 'ПланСчетов.' || substr(type, 17)
        WHEN 'ChartOfCalculationTypes' THEN 'ПланВидовРасчета.' || substr(type, 25)
        WHEN 'ChartOfCharacteristicTypes' THEN 'ПланВидовХарактеристик.' || substr(type, 28)
        ELSE type END;
$$;

-- PostgreSQL cuts a long name, and could so take it for the name of another view or column. `meant` has the right
-- name for the MD5 of each such name. The function is IMMUTABLE so that it runs once, when the query is planned.
CREATE FUNCTION pritok_check_names(meant jsonb) RETURNS boolean LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    typed text;
    right_name text;
BEGIN
    FOR typed IN SELECT (regexp_matches(current_query(), '[0-9A-Za-z_\u0400-\u04FF]{32,}', 'g'))[1] LOOP
        right_name := meant ->> md5(lower(typed COLLATE "C"));
        IF right_name IS NOT NULL THEN
            RAISE 'PostgreSQL cuts the name % to 63 bytes, and it then means something else. Write % instead', typed, right_name
            USING ERRCODE = 'ambiguous_alias';
        END IF;
    END LOOP;
    RETURN true;
END $$;

-- A view has this in its query from a change of its table's types until it is made again.
CREATE FUNCTION pritok_view_is_outdated() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RAISE 'a table of this view has just changed a type. Try again soon. If this repeats, run `pritok views update`'
    USING ERRCODE = 'object_not_in_prerequisite_state';
END $$;

-- The readers of views call them.
GRANT EXECUTE ON FUNCTION pritok_totals_until, pritok_type_name, pritok_check_names, pritok_view_is_outdated TO PUBLIC;
