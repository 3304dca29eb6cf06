"""What /metrics shows."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from predictor.server.messages import Status

_TOTALS = {
    "prompt_tokens": "Prompt tokens, cached ones included.",
    "cached_tokens": "Prompt tokens that the cache already held.",
    "generated_tokens": "Tokens of answers.",
    "drafted_tokens": "Draft tokens that were verified.",
    "accepted_tokens": "Draft tokens that were emitted.",
}


class Metrics(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status
        self.total_blocks = self.window_blocks = 0
        self.responses = Counter(
            "predictor_responses", "Responses begun, by HTTP status.", ["status"], registry=None
        )
        self.first_token_seconds = Histogram(
            "predictor_time_to_first_token_seconds",
            "From joining the queue to the first token.",
            buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150),
            registry=None,
        )
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        for name, meaning, value in (
            ("requests_running", "Busy slots.", len(status.slots)),
            ("requests_waiting", "Choices in the queue, preempted ones included.", status.waiting),
            ("kv_cache_blocks", "Blocks that the KV cache may grow to.", self.total_blocks),
            ("kv_cache_used_blocks", "Blocks that running requests hold.", status.used_blocks),
            ("kv_cache_kept_blocks", "Free blocks that hold a prefix for later.", status.kept_blocks),
            ("kv_cache_window_blocks", "Blocks that sliding layers have of their own.", self.window_blocks),
            ("kv_cache_used_window_blocks", "Those that running requests hold.", status.used_window_blocks),
        ):
            yield GaugeMetricFamily(f"predictor_{name}", meaning, value)
        for name, meaning in _TOTALS.items():
            yield CounterMetricFamily(f"predictor_{name}", meaning, getattr(status, name))
        for family in (*self.responses.collect(), *self.first_token_seconds.collect()):
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family
