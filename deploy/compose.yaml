services:
  pritok:
    build: ..
    image: pritok
    restart: unless-stopped
    env_file: pritok.env
    environment:
      TZ: Europe/Moscow
      PRITOK_LISTEN: 0.0.0.0:8080
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - ./config:/config:ro
      - cache:/var/cache/pritok
    # Time to store and acknowledge the current package.
    stop_grace_period: 60s
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]

  # Starts only with `--profile clickhouse`. See docs/tasks/send-to-clickhouse-and-kafka.md.
  clickhouse:
    profiles: [clickhouse]
    image: clickhouse/clickhouse-server:26.11
    restart: unless-stopped
    environment:
      CLICKHOUSE_USER: etl
      CLICKHOUSE_PASSWORD: ${CH_PASSWORD:-}
    ports:
      - 127.0.0.1:8123:8123
    volumes:
      - clickhouse:/var/lib/clickhouse
    ulimits:
      nofile: 262144

volumes:
  cache:
  clickhouse:
