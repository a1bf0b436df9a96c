"""This package holds the decode job, which resumes samples and streams their tokens."""
