groups:
  - name: pritok
    rules:
      - alert: PritokDown
        expr: absent(pritok_database_up == 1)
        for: 5m
        annotations:
          summary: No Pritok process answers and reaches PostgreSQL
      - alert: PritokSourceStale
        expr: max by (schema, plan) (pritok_source_stale) == 1
        for: 5m
        annotations:
          summary: "The exchange {{ $labels.plan }} is behind"
      - alert: PritokSourceFailing
        expr: max by (schema, plan) (pritok_source_failing) == 1
        for: 15m
        annotations:
          summary: "The exchange {{ $labels.plan }} keeps failing"
      - alert: PritokQuarantine
        expr: max by (schema) (pritok_quarantine_entries) > 0
        for: 15m
        annotations:
          summary: "{{ $value }} entries could not be stored"
      - alert: PritokLoadFailing
        expr: max by (schema, object) (pritok_load_failing) == 1
        for: 1h
        annotations:
          summary: "The full load of {{ $labels.object }} has failed"
      - alert: PritokHandlerBehind
        expr: max by (schema, handler) (pritok_handler_lag_seconds * pritok_handler_enabled) > 900
        for: 5m
        annotations:
          summary: "The handler {{ $labels.handler }} is {{ $value | humanizeDuration }} behind"
