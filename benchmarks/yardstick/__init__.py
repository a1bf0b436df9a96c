"""The yardstick runs fixed workloads on clusterctl and its peers, beside the limits of the machine."""

# A run's figures are named "workload.figure", with the unit last: {"single.token_ms": 12.5}.
Figures = dict[str, float]

COLD_PROMPT_TOKENS, LONG_PROMPT_TOKENS = 1560, 7680  # of `prefix` and of `long`
