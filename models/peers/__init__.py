"""The sizing rules of Kruize, KRR and the Vertical Pod Autoscaler, restated for comparison."""
