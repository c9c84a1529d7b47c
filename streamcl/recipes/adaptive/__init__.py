"""The default on a pretrained backbone: a kernel head, under which the encoder may learn."""
