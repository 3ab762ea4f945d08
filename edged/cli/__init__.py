"""`edgectl`: arguments in, tables and progress out."""
