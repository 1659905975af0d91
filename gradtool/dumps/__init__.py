"""Bytes on disk: headers, discovery, reading and atomic writing."""
