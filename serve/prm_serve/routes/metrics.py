"""Prometheus metrics. Every request passes the gateway, so its counts cover all replicas and outlive them."""

from collections.abc import Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from prm.scoring import Failed
from prm_serve.replicas.batching import BatchReport, Outcomes

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "prm", "registry": self._registry}
        each: dict[str, Any] = own | {"labelnames": ["replica"]}
        self.requests = Counter("requests", "Requests, by their answer", ["route", "status"], **own)
        self.seconds = Histogram("request_seconds", "Time to answer", ["route"], buckets=_SECONDS, **own)
        self.queue = Gauge("queue_requests", "Requests that wait or are being scored", **own)
        self.queue_bytes = Gauge("queue_bytes", "Their bodies", **own)
        self.unscorable = Counter(
            "unscorable_rewards", "Fixed rewards that /get_reward gave", ["code"], **own
        )
        self.retries = Counter("replica_retries", "Calls sent again because a replica was lost", **own)
        self.swaps = Counter("swaps", "Models swapped in", **own)
        self.searches = Gauge("searches", "Searches under way", **own)
        self.samples = Gauge(
            "policy_samples", "Samples that the policy is writing, or that wait for it", **own
        )
        self._key_requests = Counter("key_requests", "Requests, by key", ["key", "route", "status"], **own)
        self._key_tokens = Counter("key_tokens", "Tokens, by key", ["key", "kind"], **own)
        self._errors = Counter("item_errors", "Items that could not be scored", ["code"], **own)
        self._tokens = Counter("tokens", "Tokens in the items", **each)
        self._computed = Counter("computed_tokens", "Those neither shared nor cached", **each)
        self._hits = Counter("cache_hit_tokens", "Those found in the cache", **each)
        self._waits = Histogram("queue_seconds", "Time to get into a batch", buckets=_SECONDS, **each)
        self._traces = Histogram(
            "batch_traces", "Traces in a batch", buckets=[2**n for n in range(11)], **each
        )
        self._sizes = Histogram(
            "batch_tokens", "Tokens in a batch", buckets=[4**n for n in range(2, 10)], **each
        )
        self._cache = Gauge("cache_bytes", "Memory of the cache", **each)
        self._replicas = Gauge("replicas", "Replicas that answer", **own)
        self._model = Gauge("model_info", "The model in service", ["model_version"], **own)

    def used(self, key: str, route: str, status: int, tokens: Mapping[str, int]) -> None:
        """`key` is its name, which is empty if the request had none."""
        self._key_requests.labels(key, route, status).inc()
        for kind, count in tokens.items():
            self._key_tokens.labels(key, kind).inc(count)

    def scored(self, replica: int, outcomes: Outcomes, batches: Sequence[BatchReport], hits: int) -> None:
        self._tokens.labels(replica).inc(sum(usage.tokens for _, usage in outcomes))
        self._hits.labels(replica).inc(hits)
        for result, _ in outcomes:
            if isinstance(result, Failed):
                self._errors.labels(result.error.code).inc()
        for batch in batches:
            self._computed.labels(replica).inc(batch.computed_tokens)
            self._traces.labels(replica).observe(batch.traces)
            self._sizes.labels(replica).observe(batch.tokens)
            for wait in batch.waits:
                self._waits.labels(replica).observe(wait)

    def page(self, version: str, statuses: Sequence[dict[str, Any]]) -> bytes:
        for gauge in (self._model, self._cache):
            gauge.clear()
        self._model.labels(version).set(1)
        self._replicas.set(len(statuses))
        for status in statuses:
            self._cache.labels(status["replica"]).set(status["cache_bytes"])
        return generate_latest(self._registry)
