"""Entry points of the limited children."""
