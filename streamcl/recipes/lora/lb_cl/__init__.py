"""LB-CL (Qiao and Mahdavi, 2024). docs/methods/adapters.md says which choices are ours."""
