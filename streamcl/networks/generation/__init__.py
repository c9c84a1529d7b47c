"""Language and vision-language models, which write their answers."""
