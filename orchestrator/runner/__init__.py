"""Our processes inside a job. They import little, since they start with every attempt.

The runner (`supervisor`) claims the attempt, follows its log and records the outcome. On each node
an `agent` runs the script and owns its processes. The script writes straight to the log file, so
nothing here can make a trainer wait.
"""
