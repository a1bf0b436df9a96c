"""Express the figures of one turn as shares of the machine's peak rates."""

from benchmarks.yardstick import LONG_PROMPT_TOKENS, Figures


def shares(figures: Figures, cold_prompt_operations: float) -> Figures:
    """Return the shares that these figures allow. They hold a server's times and sizes, and both peak rates."""
    operations_per_ms = figures["peak.integer_gop_per_s"] * 1e6
    read_bytes_per_ms = figures["peak.read_gb_per_s"] * 1e6
    cold_ms = figures.get("prefix.cold_first_token_ms")
    token_ms, long_token_ms = figures.get("single.token_ms"), figures.get("long.token_ms")
    weights_mb, kv_bytes = figures.get("memory.active_weights_mb"), figures.get("memory.token_kv_bytes")

    percents = {}
    if cold_ms and cold_prompt_operations:
        percents["share.prefill_percent"] = 100 * cold_prompt_operations / cold_ms / operations_per_ms
    if token_ms and weights_mb:
        percents["share.decode_percent"] = 100 * weights_mb * 1e6 / token_ms / read_bytes_per_ms
    if token_ms and long_token_ms and kv_bytes and long_token_ms > token_ms:
        attention_ms = long_token_ms - token_ms
        percents["share.attention_percent"] = 100 * LONG_PROMPT_TOKENS * kv_bytes / attention_ms / read_bytes_per_ms
    return percents
