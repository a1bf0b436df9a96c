"""Transfers of KV between a worker's pool and the stores."""
