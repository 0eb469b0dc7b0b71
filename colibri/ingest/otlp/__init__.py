"""OpenTelemetry ingestion: decoding of OTLP bodies, and their mapping to captured events."""
