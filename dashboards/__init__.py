"""The dashboard. It shows saved reports and history; it does no sizing and changes nothing."""
