"""The release. CONTRIBUTING.md says when each part of it moves."""

VERSION = "0.3.0"
