# The team server. Build it from the repository's root: docker build -f deploy/Dockerfile .

FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY colibri colibri
COPY migrations migrations
RUN python -m venv /opt/colibri \
    && /opt/colibri/bin/pip install --no-cache-dir '.[metrics,otel,postgres]'

FROM python:3.13-slim
RUN useradd --uid 8750 --home-dir /var/lib/colibri --no-create-home colibri \
    && install -d -m 700 -o colibri -g colibri /var/lib/colibri
COPY --from=build /opt/colibri /opt/colibri
ENV PATH=/opt/colibri/bin:$PATH COLIBRI_DB=/var/lib/colibri/trail.db
USER 8750
VOLUME /var/lib/colibri
EXPOSE 8750
ENTRYPOINT ["colibri"]
CMD ["serve", "--http", "0.0.0.0:8750", "--tls-cert", "/etc/colibri/tls/chain.pem", "--tls-key", "/etc/colibri/tls/key.pem"]
