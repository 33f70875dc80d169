"""Physical cards: how many are in use, who waits for one and why, and how many are needed."""
