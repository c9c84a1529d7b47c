"""The kinds of input and of target: checking, encoding and collating what a user gives."""
