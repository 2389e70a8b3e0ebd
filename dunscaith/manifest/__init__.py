"""Reads the manifests of `dunscaith launch`, and converts each to an ordinary job."""
