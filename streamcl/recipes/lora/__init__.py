"""Low-rank weights on a frozen backbone. docs/methods/adapters.md lists departures."""
