"""ArtiHippo (Savadikar, Dai and Wu, 2023). docs/artihippo.md lists departures."""
