"""This package tracks which blocks of the KV pool hold what. It touches no tensor and does no I/O."""
