scrape_configs:
  - job_name: gradwire
    scrape_interval: 10s
    authorization:
      credentials_file: /keys/api-key
    static_configs:
      - targets: ["gradwire:8000"]
