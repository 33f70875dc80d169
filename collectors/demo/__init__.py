"""A seeded synthetic cluster, for trying the product without one."""
