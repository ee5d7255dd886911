-- The views over columns $2 of table $1, or over the whole view or function whose OID is $3, and the views over those.
-- Each comes after all that it stands on, with its kind, its name, the statement that creates it, and those that restore the rest.
WITH RECURSIVE dependents (oid, depth) AS (
    SELECT r.ev_class, 1
    FROM pg_attribute a
         JOIN pg_depend d ON (d.refclassid, d.refobjid, d.refobjsubid) = ('pg_class'::regclass, a.attrelid, a.attnum)
         JOIN pg_rewrite r ON (d.classid, d.objid) = ('pg_rewrite'::regclass, r.oid) AND r.rulename = '_RETURN'
    WHERE a.attrelid = $1::text::regclass AND a.attname = ANY($2::name[])
    UNION
    SELECT r.ev_class, 1
    FROM pg_depend d JOIN pg_rewrite r ON (d.classid, d.objid) = ('pg_rewrite'::regclass, r.oid) AND r.rulename = '_RETURN'
    WHERE d.refclassid IN ('pg_class'::regclass, 'pg_proc'::regclass) AND d.refobjid = $3
    UNION
    SELECT r.ev_class, depth + 1
    FROM dependents
         JOIN pg_depend d ON (d.refclassid, d.refobjid) = ('pg_class'::regclass, dependents.oid)
         JOIN pg_rewrite r ON (d.classid, d.objid) = ('pg_rewrite'::regclass, r.oid) AND r.rulename = '_RETURN'
    WHERE r.ev_class <> dependents.oid AND depth < 100
),
views AS (
    SELECT c.oid, c.relkind, c.relowner, c.relacl, c.reloptions, c.relispopulated, depth,
           CASE c.relkind WHEN 'm' THEN 'MATERIALIZED VIEW' ELSE 'VIEW' END AS kind,
           format('%I.%I', n.nspname, c.relname) AS name
    FROM (SELECT oid, max(depth) AS depth FROM dependents GROUP BY oid) deepest
         JOIN pg_class c USING (oid)
         JOIN pg_namespace n ON n.oid = c.relnamespace
)
SELECT kind, name,
       concat('CREATE ', kind, ' ', name, ' WITH (' || array_to_string(reloptions, ', ') || ')', ' AS ',
              rtrim(pg_get_viewdef(v.oid), ';'), CASE relkind WHEN 'm' THEN ' WITH NO DATA' END),
       ARRAY(
           SELECT statement FROM (
               SELECT 1, format('ALTER %s %s OWNER TO %s', kind, name, relowner::regrole)
               UNION ALL
               SELECT 2, format('GRANT %s %s ON %s TO %s %s', privilege_type, columns, name,
                                CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                                CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END)
               FROM (SELECT '', relacl
                     UNION ALL
                     SELECT format('(%I)', attname), attacl FROM pg_attribute WHERE attrelid = v.oid) acls (columns, acl),
                    aclexplode(acl)
               UNION ALL
               SELECT 3, CASE objsubid WHEN 0 THEN format('COMMENT ON %s %s IS %L', kind, name, description)
                                       ELSE format('COMMENT ON COLUMN %s.%I IS %L', name, attname, description) END
               FROM pg_description LEFT JOIN pg_attribute ON (attrelid, attnum) = (objoid, objsubid)
               WHERE (classoid, objoid) = ('pg_class'::regclass, v.oid)
               UNION ALL
               SELECT 4, format('ALTER VIEW %s ALTER %I SET DEFAULT %s', name, attname, pg_get_expr(adbin, adrelid))
               FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE adrelid = v.oid
               UNION ALL
               SELECT 5, pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = v.oid AND NOT tgisinternal
               UNION ALL
               SELECT 6, pg_get_ruledef(oid) FROM pg_rewrite WHERE ev_class = v.oid AND rulename <> '_RETURN'
               UNION ALL
               SELECT 7, pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = v.oid
               UNION ALL
               SELECT 8, 'REFRESH MATERIALIZED VIEW ' || name WHERE relkind = 'm' AND relispopulated
           ) statements (step, statement)
           ORDER BY step)
FROM views v
ORDER BY depth, name
