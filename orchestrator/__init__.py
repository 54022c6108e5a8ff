"""Run each row of a spreadsheet as a training job, on Slurm or one machine."""
