"""The contract that every method keeps."""
