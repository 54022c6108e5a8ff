"""Kubernetes: an Indexed Job for each run's attempt, and one small Job for the keeper."""

JOB_VARIABLE = "SWEEP_KUBERNETES_JOB"  # In each of our pods, the name of its Job.
EXIT_GIVEN_BACK = 76  # Of a pod that waited in vain for the other pods of its row.
