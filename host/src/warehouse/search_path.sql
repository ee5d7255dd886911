-- These functions have the name of their schema in their settings. It is wrong after the schema is renamed.
DO $$
DECLARE
    function regprocedure;
BEGIN
    FOR function IN
        SELECT p.oid FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
        WHERE nspname = current_schema()
          AND proname IN ('pritok_commit_run', 'pritok_tally', 'pritok_tally_log', 'pritok_keep_version', 'pritok_totals_until')
          AND proconfig IS DISTINCT FROM ARRAY[format('search_path=%I, pg_temp', nspname)]
    LOOP
        EXECUTE format('ALTER FUNCTION %s SET search_path = %I, pg_temp', function, current_schema());
    END LOOP;
END $$;
