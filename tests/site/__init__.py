"""Tests of a site as it really runs: cgroups, NFS and an ordinary user. See `run` beside this."""
