"""Slurm. Only options and output that both 22.05 and current releases document are used."""
