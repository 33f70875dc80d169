"""The decisions that give nodes the MIG layouts of a plan, with their quotas, and take them back."""
