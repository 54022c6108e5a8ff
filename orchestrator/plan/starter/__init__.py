"""The config that `sweep init` writes."""
