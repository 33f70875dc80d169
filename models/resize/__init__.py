"""From a recommendation to the edits of an object. `patch`, `apply` and the dashboard all use this."""
