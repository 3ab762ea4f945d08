"""What edged keeps on disk: users' files, the registry and the cache."""
