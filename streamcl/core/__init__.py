"""Errors, files, plugins, devices and state: what every other layer shares."""
