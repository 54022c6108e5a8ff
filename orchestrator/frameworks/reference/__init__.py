"""The reference trainers of `orchestrator.trainers`, whose log is plain JSON lines."""

MODULES = ("orchestrator.trainers.gpt", "orchestrator.trainers.megatron_gpt")
