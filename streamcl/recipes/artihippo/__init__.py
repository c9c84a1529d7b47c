"""ArtiHippo (Savadikar, Dai and Wu, 2023). docs/methods/artihippo.md lists departures."""
