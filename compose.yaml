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

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: gradwire
  AWS_SECRET_ACCESS_KEY: ${CLUSTER_SECRET:-gradwire}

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

  proxy: # In place of the first, three replicas and their stores: docker compose up proxy
    <<: *hardened
    profiles: [cluster]
    image: nginxinc/nginx-unprivileged:1.28-alpine
    ports: ["127.0.0.1:8000:8000"]
    networks: [default, cluster]
    tmpfs: [/tmp]
    depends_on:
      replica: { condition: service_healthy, restart: true }
    volumes:
      - ./deploy/cluster/nginx.conf:/etc/nginx/nginx.conf:ro

  replica:
    <<: *server
    profiles: [cluster]
    build: { context: ., target: cpu }
    deploy: { replicas: 3 }
    networks: [cluster]
    depends_on: [postgres, s3] # A replica waits until they answer.
    environment:
      <<: *s3-keys
      AWS_ENDPOINT_URL: http://s3:8333
      GRADWIRE_API_KEY: ${GRADWIRE_API_KEY:-}
      GRADWIRE_DATABASE_URL: postgresql://gradwire:${CLUSTER_SECRET:-gradwire}@postgres/gradwire
      GRADWIRE_STORAGE_URL: s3://gradwire
      GRADWIRE_WORKERS: "2"
    volumes:
      - /data # Each has a cache of its own.
      - keys:/keys

  postgres:
    <<: *hardened
    profiles: [cluster]
    image: postgres:17-alpine
    user: postgres
    networks: [cluster]
    tmpfs: ["/var/run/postgresql:mode=1777", /tmp]
    environment:
      POSTGRES_USER: gradwire
      POSTGRES_PASSWORD: ${CLUSTER_SECRET:-gradwire}
    volumes:
      - postgres:/var/lib/postgresql/data

  s3: # It makes the bucket at the first write.
    <<: *hardened
    profiles: [cluster]
    image: chrislusf/seaweedfs:4.18
    user: seaweed
    networks: [cluster]
    tmpfs: [/tmp]
    entrypoint: [weed, -logtostderr=true]
    command: server -s3 -dir=/data -ip=s3 -volume.max=0 -master.volumeSizeLimitMB=1024 -master.telemetry=false
    environment: *s3-keys
    volumes:
      - s3:/data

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

networks:
  cluster: { internal: true } # The stores have no port on the host, and no way out.

volumes:
  data:
  postgres:
  s3:
  keys:
  prometheus:
  grafana:
