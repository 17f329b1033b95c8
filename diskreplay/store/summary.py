"""Counts and sizes of an open store."""

from typing import Any

from diskreplay.index import records as r
from diskreplay.storage.tail import step_bytes
from diskreplay.store.store import Store


def stats(store: Store) -> dict[str, Any]:
    state = store.state
    counts = dict(zip(r.COUNTERS, state.index.counters.tolist(), strict=True))
    fields = list(state.schema.fields.values()) if state.schema else []
    return {
        "steps": counts["live"],
        "episodes": counts["live_episodes"],
        **{name: counts[name] for name in ("added", "evicted", "deleted", "sampled")},
        "uses_at_eviction": counts["uses_at_eviction"] / max(counts["evicted"], 1),
        "bytes": sum(store.backend.list().values()),
        "raw_bytes": counts["live"] * step_bytes(fields),
        "cache_bytes": store.cache.size,
        "cache_hits": store.cache.hits,
        "cache_misses": store.cache.misses,
        "chunks_decoded": store.chunks_decoded,
    }
