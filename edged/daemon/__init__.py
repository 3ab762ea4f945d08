"""The supervisor: API, the life of each model, the job queue, metrics."""
