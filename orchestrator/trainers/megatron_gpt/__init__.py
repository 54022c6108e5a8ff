"""megatron-core's GPTModel, with tensor, pipeline and data parallelism."""
