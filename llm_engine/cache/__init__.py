"""What each layer caches, and which blocks of the pool hold it. Nothing here touches a tensor or does I/O."""
