"""What each command does. `Sweep`, in `sweep.py`, is their front and the Python API."""
