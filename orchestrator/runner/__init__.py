"""Everything that `sweep` does inside a job. It imports little, since every attempt starts it.

The runner claims the attempt (`claim`), starts an `agent` on each node (`launch`), follows the log
(`watcher`) and records the outcome (`supervisor`). It gathers facts, and `policy/` decides.
An agent runs the script and owns its processes. The script writes straight to the log file, so
nothing here can make a trainer wait.
"""
