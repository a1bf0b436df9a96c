"""The links between the cluster's processes: their one framing, a worker's messages, and the control plane's RPC."""
