"""One machine: a folder for a queue, and a detached keeper that starts what there is room for."""
