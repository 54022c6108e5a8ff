"""What the `megatron` template knows of Megatron-LM: its flags, and what it refuses."""
