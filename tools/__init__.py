"""Development tools: the demo, benchmarks and the conformance run."""
