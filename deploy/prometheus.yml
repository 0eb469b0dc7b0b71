# Replace trail.example.com. The two files that this names belong in the same directory.

global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - colibri-alerts.yml

scrape_configs:
  - job_name: colibri
    scheme: https
    authorization:
      credentials_file: colibri.token
    # For a private authority:
    # tls_config:
    #   ca_file: authority.pem
    static_configs:
      - targets: [trail.example.com:8750]
