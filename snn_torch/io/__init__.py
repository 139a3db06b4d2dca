"""Reads files as arrays and writes labels as files. This package does not depend on the network."""
