"""The admission webhook: warns of, or resizes, the next run of a job as it is submitted."""
