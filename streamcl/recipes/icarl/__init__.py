"""iCaRL (Rebuffi et al., 2017). docs/methods/baselines.md lists departures."""
