"""From a report to a MIG layout for each card. `planner.make_plan` is the way in."""
