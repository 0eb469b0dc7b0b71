# The team server and a Prometheus that watches it. docs/deployment.md has the steps.

services:
  colibri:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command:
      - serve
      - --http=0.0.0.0:8750
      - --allow-host=${COLIBRI_HOST:?Set COLIBRI_HOST to the name in the certificate}
      - --tls-cert=/etc/colibri/tls/chain.pem
      - --tls-key=/etc/colibri/tls/key.pem
    ports:
      - "8750:8750"
    networks:
      default:
        aliases:
          - ${COLIBRI_HOST}
    volumes:
      # A named volume, because SQLite cannot be written on a directory shared with the host.
      - store:/var/lib/colibri
      - /etc/colibri/tls:/etc/colibri/tls:ro
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    init: true
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - "127.0.0.1:9090:9090"
    volumes:
      - metrics:/prometheus
      - /etc/prometheus:/etc/prometheus:ro
    restart: unless-stopped

volumes:
  store:
  metrics:
