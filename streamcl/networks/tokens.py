"""The padding of token ids, and the limits of a text's length."""

PADDING = -1
DEFAULT_TOKENS, MIN_TOKENS, MAX_TOKENS = 128, 8, 8192
#: The usual limit of a text that is read in windows.
WHOLE_TOKENS = 2048
#: No tokenizer gets more characters than this for each token that is kept.
MAX_CHARACTERS_PER_TOKEN = 100
