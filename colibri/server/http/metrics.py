"""Prometheus metrics. Imported only if prometheus-client is installed."""

from typing import Any

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)

from colibri.api.monitoring import PeriodicVerification
from colibri.api.serving import (
    get_integrity_monitor,
    get_queue_depth,
    observe_commits,
    read_projection_lag,
)
from colibri.core.session_tree import compute_tree_depth
from colibri.server.http.certificate import ServerCertificate
from colibri.server.mcp.registry import Envelope, ToolRegistry

_MAX_SESSION_LABELS = 20
_BUCKETS_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)


class Metrics:
    content_type = CONTENT_TYPE_LATEST

    def __init__(
        self,
        tools: ToolRegistry,
        verification: PeriodicVerification | None,
        certificate: ServerCertificate | None,
    ) -> None:
        self._log = tools.log
        self._registry = CollectorRegistry()
        common: dict[str, Any] = {"namespace": "colibri", "registry": self._registry}
        merkle: dict[str, Any] = common | {"subsystem": "merkle"}
        self._appends = Counter("appends", "Events that this server's writer appended.", **common)
        self._batch_size = Histogram(
            "group_size", "Events in a commit.", buckets=[2**n for n in range(11)], **common
        )
        self._commit_seconds = Histogram(
            "commit_seconds", "Time of a commit.", buckets=_BUCKETS_SECONDS, **common
        )
        self._otlp_items = Counter(
            "otlp_items", "Spans and log records received.", ["signal", "outcome"], **common
        )
        self._queue_depth = Gauge("queue_depth", "Requests waiting for the writer.", **common)
        self._lag = Gauge("projection_lag", "Events past the projections' cursor.", **common)
        self._integrity_failed = Gauge(
            "integrity_failed", "1 from a failed check until a full verification passes.", **common
        )
        self._integrity_failures = Counter(
            "integrity_failures", "Reads and verifications that failed a check.", **common
        )
        self._failure_count = 0
        self._degraded = Gauge("degraded", "1 while health lists a problem.", **common)
        self._unsigned = Gauge("unsigned_events", "Events past the last checkpoint.", **common)
        self._cosignature_age = Gauge(
            "cosignature_age_seconds", "Age of a witness's last signature.", ["witness"], **common
        )
        self._witness_failing = Gauge(
            "witness_failing", "1 if the last submission failed.", ["witness"], **common
        )
        if verification:
            schedule: dict[str, Any] = common | {"subsystem": "verification"}
            interval = Gauge("interval_seconds", "The value of --verify-every.", **schedule)
            interval.set(verification.interval_seconds)
            completed_at = Gauge("timestamp_seconds", "The end of the last run, or 0.", **schedule)
            completed_at.set_function(lambda: verification.completed_at)
            duration = Gauge("duration_seconds", "Time of the last run.", **schedule)
            duration.set_function(lambda: verification.duration_seconds)
        if certificate:
            expiry = Gauge("certificate_expiry_timestamp_seconds", "Its notAfter.", **common)
            expiry.set_function(lambda: certificate.expires_at)
        self._proof_seconds = Histogram(
            "proof_generation_seconds",
            "Time of a proof.",
            ["tree_depth"],
            buckets=_BUCKETS_SECONDS,
            **merkle,
        )
        self._verify_seconds = Histogram(
            "verification_seconds",
            "Time of a check.",
            ["result"],
            buckets=_BUCKETS_SECONDS,
            **merkle,
        )
        self._verifications = Counter(
            "verifications", "Calls of merkle_verify.", ["result"], **merkle
        )
        self._proofs = Counter("proofs_generated", "Calls of merkle_proof.", ["status"], **merkle)
        self._depth = Gauge("tree_depth", "A recent session's tree.", ["session_id"], **merkle)
        self._members = Gauge("action_count", "A recent session's size.", ["session_id"], **merkle)
        self._hashes = Counter("hash_computations", "2n - 1 for each seal and audit.", **merkle)
        self._audited = Counter("audit_actions", "Members audited.", ["integrity"], **merkle)
        tools.observers.append(self._on_tool_call)
        observe_commits(self._log, self._on_commit)

    async def render_text(self, *, include_sessions: bool) -> bytes:
        self._lag.set(await read_projection_lag(self._log))
        self._queue_depth.set(get_queue_depth(self._log))
        recent = await self._log.list_sessions(limit=_MAX_SESSION_LABELS)
        health = await self._log.health()
        # Nothing below awaits, so a concurrent scrape cannot add its session labels to this one.
        self._depth.clear()
        self._members.clear()
        for session in recent.sessions if include_sessions else ():
            self._members.labels(session.session_id).set(session.action_count)
            self._depth.labels(session.session_id).set(compute_tree_depth(session.action_count))
        self._degraded.set(bool(health.problems))
        self._cosignature_age.clear()
        self._witness_failing.clear()
        for witness in health.witnesses:
            age_seconds = float("inf") if witness.age_seconds is None else witness.age_seconds
            self._cosignature_age.labels(witness.id).set(age_seconds)
            self._witness_failing.labels(witness.id).set(witness.error is not None)
        signed_count = health.last_checkpoint.size if health.last_checkpoint else 0
        self._unsigned.set(max(0, health.event_count - signed_count))
        monitor = get_integrity_monitor(self._log)
        self._integrity_failed.set(monitor.first_finding is not None)
        previous_count, self._failure_count = self._failure_count, monitor.failure_count
        self._integrity_failures.inc(self._failure_count - previous_count)
        return generate_latest(self._registry)

    def on_otlp_items(self, signal: str, outcome: str, count: int) -> None:
        self._otlp_items.labels(signal, outcome).inc(count)

    def _on_commit(self, event_count: int, seconds: float) -> None:
        if event_count:
            self._appends.inc(event_count)
            self._batch_size.observe(event_count)
            self._commit_seconds.observe(seconds)

    def _on_tool_call(self, tool: str, envelope: Envelope, seconds: float) -> None:
        data = envelope.get("data")
        if tool == "merkle_proof":
            self._proofs.labels("success" if data else "error").inc()
            if data:
                self._proof_seconds.labels(len(data["proof_path"]) + 1).observe(seconds)
        elif tool == "merkle_verify":
            result = "error" if not data else "valid" if data["valid"] else "invalid"
            self._verifications.labels(result).inc()
            self._verify_seconds.labels(result).observe(seconds)
        elif tool == "merkle_finalize" and data:
            self._hashes.inc(2 * data["action_count"] - 1)
        elif tool == "merkle_audit" and data:
            self._audited.labels(data["integrity"]).inc(data["total_actions"])
            self._hashes.inc(max(0, 2 * data["total_actions"] - 1))
