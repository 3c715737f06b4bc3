"""Computing a table: the key, the cache, the workers and the result."""
