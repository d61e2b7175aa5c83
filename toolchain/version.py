"""The release. It is the same in a checkout and in an installation, so both build the same bytes."""

VERSION = "0.1.0"
