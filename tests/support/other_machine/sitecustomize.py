"""Makes each Python process of a test's host see the processor and the memory that `Host.pretend` has set."""

import json
import os

if os.path.exists(path := os.path.join(os.environ.get("CLUSTERCTL_HOME", ""), "machine.json")):
    from llm_engine.backends.cpu import host
    from llm_engine.planning import machine
    from llm_engine.spec.control_groups import MemoryLimit

    with open(path) as file:
        features, size_bytes = json.load(file)
    if features is not None:
        host.host_features = lambda: frozenset(features)
    if size_bytes:
        machine.memory_limits = lambda: [MemoryLimit(size_bytes, size_bytes)]
