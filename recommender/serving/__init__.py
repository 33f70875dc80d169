"""`recommend serve`: the schedule, the runs, and the routes that publish the latest report."""
