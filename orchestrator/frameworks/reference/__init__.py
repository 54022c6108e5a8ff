"""The reference trainers of `orchestrator.trainers`, whose log is plain JSON lines."""
