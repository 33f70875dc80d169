"""Changes of size: finding them in history, judging them, and adding up what they saved."""
