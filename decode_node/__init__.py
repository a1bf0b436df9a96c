"""The decode job, which resumes samples and streams their tokens."""
