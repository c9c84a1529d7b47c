"""Low-rank weights on a frozen backbone, and the ways of training them."""
