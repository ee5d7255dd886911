-- $1 to $3 list the tables of the objects that have references: the object, the table's place in it, and its name.
WITH followed AS (
    INSERT INTO pritok_followed_keys (object, key)
    SELECT object, key FROM pritok_arrivals
    WHERE NOT skipped AND error IS NULL AND object = ANY(ARRAY(TABLE pritok_followed_objects)) ORDER BY entry
), entries AS MATERIALIZED (
    SELECT object, key[1]::uuid AS ref, marked_lines FROM pritok_arrivals
    WHERE NOT skipped AND error IS NULL AND object = ANY($1)
), marked AS (
    INSERT INTO pritok_marked_rows AS old (ref, table_name, lines, merged_on)
    SELECT ref, name, coalesce(marked_lines[place]::integer, 0), $4
    FROM entries e JOIN unnest($1::text[], $2::integer[], $3::text[]) AS tables (object, place, name) USING (object)
    WHERE marked_lines[place] <> '0'
       OR EXISTS (SELECT FROM pritok_marked_rows m WHERE (m.ref, table_name) = (e.ref, name) AND lines > 0 OFFSET 0)
    ON CONFLICT (ref, table_name) DO UPDATE SET lines = excluded.lines, merged_on = excluded.merged_on
    WHERE old.lines <> excluded.lines
    RETURNING table_name
)
SELECT DISTINCT table_name FROM marked
