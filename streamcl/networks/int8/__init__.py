"""The quick pass of BERT and DINOv2 on a CPU, with no padding and with products in int8.

Whole numbers sum exactly, and all else works on one token or one sample. So a sample's features
are the same to the bit, whatever shares its batch.
"""
