"""Images: their files, their tokens in a prompt, and the towers that make their embeddings."""
