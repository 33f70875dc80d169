"""GPUs: the catalogue, and the only code that knows how a vendor spells resources and node labels."""
