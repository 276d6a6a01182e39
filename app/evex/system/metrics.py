"""What `/metrics` shows. No label holds an id or anything that an agent wrote."""

from prometheus_client import Counter, Gauge, Histogram

MESSAGES = Counter("evex_messages", "Messages, by what became of them", ["kind", "outcome"])
DELIVERY_SECONDS = Histogram(
    "evex_delivery_seconds",
    "From accepting a message to its recipient holding it",
    buckets=(0.01, 0.05, 0.25, 1, 5, 30, 300, 3600),
)
WAITING = Gauge("evex_waiting_outboxes", "Children with a message that is not yet delivered")
WATCHED = Gauge("evex_watched_children", "Children followed on OpenHands' event stream")
UPSTREAM = Counter("evex_openhands_requests", "HTTP requests to OpenHands", ["status"])
REFUSED = Counter("evex_refused_credentials", "Requests refused for their bearer token", ["code"])
