"""The state of requests: rows of a pool, and the journal from which they can be rebuilt."""
