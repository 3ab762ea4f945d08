"""The HTTP/1.1 server. httptools parses the head of each request."""
