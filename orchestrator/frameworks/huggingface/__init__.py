"""Hugging Face's Trainer, and scripts that are built on it, such as TRL's."""

STATE = "trainer_state.json"  # The last file that the Trainer writes into a checkpoint.
INCOMPLETE = "checkpoint-is-incomplete.txt"  # It lies in a checkpoint during a save on a signal.
