x-hardened: &hardened
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-server: &server
  <<: *hardened
  stop_grace_period: 70s
  environment:
    GRADWIRE_API_KEY: ${GRADWIRE_API_KEY:-} # Besides the one made in /keys at first start.
  volumes:
    - data:/data
    - keys:/keys

services:
  gradwire:
    <<: *server
    build: { context: ., target: cpu }
    ports: ["127.0.0.1:8000:8000"]

  gpu: # In place of the one above: docker compose up gpu
    <<: *server
    profiles: [gpu]
    build: { context: ., target: gpu }
    ports: ["127.0.0.1:8000:8000"]
    tmpfs: [/tmp] # CuPy compiles and keeps its kernels there.
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  prometheus:
    <<: *hardened
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    user: "10001:65534" # The server's user, who alone may read the key.
    depends_on:
      gradwire: { condition: service_healthy }
    volumes:
      - ./deploy/monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - keys:/keys:ro
      - prometheus:/prometheus

  grafana:
    <<: *hardened
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    tmpfs: [/tmp]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true" # As a viewer. There is no administrator to sign in as.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/gradwire.json
    volumes:
      - ./deploy/monitoring/datasource.yml:/etc/grafana/provisioning/datasources/gradwire.yml:ro
      - ./deploy/monitoring/dashboard.json:/etc/grafana/gradwire.json:ro
      - grafana:/var/lib/grafana

volumes:
  data:
  keys:
  prometheus:
  grafana:
