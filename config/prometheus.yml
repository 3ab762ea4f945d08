# Scrapes an edged on the same machine. To reach a board from elsewhere, see docs/metrics.md.
global:
  scrape_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: edged
    static_configs:
      - targets: ["127.0.0.1:9717"]
