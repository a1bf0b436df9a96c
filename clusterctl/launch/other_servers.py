"""Our name for each flag that users of vLLM, SGLang and llama.cpp type from habit.

A key is our flag, and its value lists theirs without the leading dashes. Theirs are never accepted in place of ours,
since few mean exactly the same: an error message points to ours.
"""

from collections.abc import Mapping

UP = {
    "--model": "m model-path model-id hf hf-repo",
    "--served-model-name": "a alias",
    "--lora": "enable-lora lora-modules lora-paths",
    "--speculate": "speculative-config speculative-algorithm speculative-draft-model-path md model-draft",
    "--tp": "tp tp-size tensor-parallel-size tensor-parallel tensor-split ts",
    "--decode": "dp dp-size data-parallel-size",
    "--disaggregate": "disaggregation-mode",
    "--store": "kv-transfer-config disaggregation-transfer-backend hicache-storage-backend",
    "--store-size": "hicache-size cache-ram",
    "--routing": "policy load-balance-method",
    "--device": "ngl n-gpu-layers gpu-layers",
    "--threads": "t",
    "--max-model-len": "c ctx-size context-length max-seq-len",
    "--token-budget": "b ub batch-size ubatch-size max-num-batched-tokens chunked-prefill-size max-prefill-tokens",
    "--max-num-seqs": "np parallel max-running-requests",
    "--num-blocks": "num-gpu-blocks-override max-total-tokens",
    "--gpu-memory-utilization": "mem-fraction-static",
    "--enforce-eager": "disable-cuda-graph",
    "--prefix-cache": "enable-prefix-caching cache-prompt",
    "--no-prefix-cache": "no-enable-prefix-caching disable-radix-cache no-cache-prompt",
    "--chat-template": "chat-template-file",
    "--tool-call-parser": "enable-auto-tool-choice",
    "--max-images": "limit-mm-per-prompt limit-mm-data-per-request language-model-only no-mmproj",
    "--max-queued": "max-queued-requests",
    "--request-timeout": "timeout",
    "--worker-timeout": "watchdog-timeout",
    "--http-port": "port",
    "--api-key-file": "api-key",
    "--admin-key-file": "admin-api-key",
    "--tls-cert": "ssl-certfile ssl-cert-file",
    "--tls-key": "ssl-keyfile ssl-key-file",
}
SAMPLING = {
    "--max-tokens": "n n-predict predict max-new-tokens max-completion-tokens",
    "--temperature": "temp",
    "--repetition-penalty": "repeat-penalty",
    "--system": "sys system-prompt",
    "--stop": "reverse-prompt",
}
BENCH = {
    "--url": "base-url host port",
    "--requests": "num-prompts",
    "--rate": "request-rate",
    "--concurrency": "max-concurrency",
    "--workload": "dataset-name",
    "--trace": "dataset-path",
    "--input-tokens": "input-len random-input-len n-prompt",
    "--output-tokens": "output-len random-output-len n-gen",
    "--ttft-slo": "goodput",
    "--out": "save-result result-filename output-file",
}
BY_COMMAND = {"up": UP, "doctor": UP, "generate": SAMPLING, "chat": SAMPLING, "bench": BENCH}


def our_flag(theirs: str, table: Mapping[str, str]) -> str | None:
    """Return our flag for another server's flag or config key, which may have dashes or underscores."""
    name = theirs.replace("_", "-").lstrip("-")
    return next((ours for ours, names in table.items() if name in names.split()), None)
