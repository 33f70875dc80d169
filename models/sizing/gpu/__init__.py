"""The verdict on a GPU: keep it with a reason, or the slice or fraction that would do."""
