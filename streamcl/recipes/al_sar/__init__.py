"""aL-SAR (Seo, Koh and Choi, ICLR 2025). docs/methods/al-sar.md lists departures."""
