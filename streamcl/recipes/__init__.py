"""The methods, each a short recipe of parts. `catalog` lists them."""
