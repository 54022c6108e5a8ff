"""Rendering a row into a script: templates, quoting, launchers' rules, containers, snapshots."""
