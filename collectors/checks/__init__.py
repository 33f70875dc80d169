"""The checks behind `recommend doctor`. Each failure comes with its fix."""
