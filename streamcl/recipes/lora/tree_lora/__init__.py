"""TreeLoRA (Qian et al., 2025). docs/methods/adapters.md lists departures."""
