-- Each replicated table with its columns. A column that no source fills has no origin.
SELECT origin, name, is_from_1c, coalesce(key, '{}'), names, types, origins
FROM (SELECT origin, name, true, origin, '{}' FROM pritok_names WHERE scope = ''
      UNION ALL
      SELECT source, name, false, 'sqlserver:' || name, coalesce(omitted, '{}')
      FROM pritok_targets LEFT JOIN pritok_histories ON table_name = name) t (origin, name, is_from_1c, columns_scope, omitted)
     JOIN pg_class c ON relname = name::name AND relkind IN ('r', 'p')
                    AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = current_schema())
     LEFT JOIN pg_constraint k ON conrelid = c.oid AND contype = 'p',
     LATERAL (SELECT array_agg(attname::text ORDER BY attnum) FILTER (WHERE attnum = ANY(conkey)) AS key,
                     array_agg(attname::text ORDER BY attnum) AS names,
                     array_agg(format_type(atttypid, atttypmod) ORDER BY attnum) AS types,
                     array_agg((SELECT n.origin FROM pritok_names n
                                WHERE (scope, n.name) = (columns_scope, attname::text COLLATE "default") AND n.name <> ALL(omitted))
                               ORDER BY attnum) AS origins
              FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) columns
WHERE 'merged_on' = ANY(names)
ORDER BY name
