"""Children under memory, time and priority limits."""
